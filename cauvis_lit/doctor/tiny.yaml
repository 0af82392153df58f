# The detector that `doctor` trains: every kind of layer, with a random ViT.
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: test_vit
      pretrained: false
      taps: [0, 1]
      adapter:
        class_path: cauvis_lit.backbone.Cauvis
        init_args: {prompts: 5}
  neck:
    class_path: cauvis_lit.backbone.Pyramid
    init_args: {dim: 64, scales: [2, 1]}
  head:
    class_path: cauvis_lit.heads.DINO
    init_args:
      queries: 20
      encoder_layers: 1
      decoder_layers: 2
      hidden: 64
      heads: 2
      denoiser:
        class_path: cauvis_lit.heads.Denoiser
        init_args: {pairs: 16}
  lr: 5.0e-3
  muon: true
  lr_drop_epochs: []
data:
  root: data
  reader:
    class_path: cauvis_lit.data.VOC
    init_args:
      train: clear/ImageSets/Main/train.txt
      domains:
        clear: clear/ImageSets/Main/test.txt
  classes: [disc, square, triangle]
  image_size: 80
  batch_size: 4
  published_min_size: 0
trainer:
  max_epochs: 4
  log_every_n_steps: 1
