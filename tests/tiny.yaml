# The real detector at the smallest size, with a random ViT, for the shapes in conftest.py.
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: test_vit
      pretrained: false
      taps: [1, 2]
      adapter:
        class_path: cauvis_lit.backbone.Cauvis
        init_args: {prompts: 5}
  neck:
    class_path: cauvis_lit.backbone.Pyramid
    init_args: {dim: 64, scales: [2, 1]}
  head:
    class_path: cauvis_lit.heads.DINO
    init_args:
      queries: 12
      encoder_layers: 1
      decoder_layers: 2
      hidden: 32
      heads: 2
      denoiser:
        class_path: cauvis_lit.heads.Denoiser
        init_args: {pairs: 8}
  lr: 1.0e-3
  lr_drop_epochs: [1]
data:
  root: data
  reader:
    class_path: cauvis_lit.data.VOC
    init_args:
      train: clear/ImageSets/Main/train.txt
      domains:
        clear: clear/ImageSets/Main/test.txt
        foggy: foggy/ImageSets/Main/test.txt
  classes: [disc, square, triangle]
  image_size: 48
  batch_size: 4
  device_batch_size: 1
  published_min_size: 40
trainer:
  accelerator: cpu
  max_epochs: 2
