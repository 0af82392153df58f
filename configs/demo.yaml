# What `cauvis-lit demo` trains: a small detector, on the shapes that the command draws.
seed_everything: 0
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: vit_small_patch14_dinov2.lvd142m
      taps: [3, 7, 11]
      low_rank: 16
      adapter:
        class_path: cauvis_lit.backbone.Cauvis
        init_args: {prompts: 16}
  neck:
    class_path: cauvis_lit.backbone.SubPatch
    init_args: {dim: 128, scales: [2, 1]}
  head:
    class_path: cauvis_lit.heads.DINO
    init_args:
      queries: 30
      encoder_layers: 1
      decoder_layers: 2
      hidden: 256
      heads: 4
      cell_matches: 4
      denoiser:
        class_path: cauvis_lit.heads.Denoiser
        init_args: {pairs: 20}
  loss:
    focal: {iou_power: 0.75}
  muon: true
  lr: 1.0e-3
  warmup_steps: 20
  lr_drop_fraction: 0.75  # After 3 of 4 epochs.
  average_decay: 0.998
data:
  root: cauvis-demo/data
  reader:
    class_path: cauvis_lit.data.VOC
    init_args:
      train: clear/ImageSets/Main/train.txt
      domains:
        clear: clear/ImageSets/Main/test.txt
        foggy: foggy/ImageSets/Main/test.txt
  classes: [disc, square, triangle]
  image_size: 128
  photometric: 0.5
  mosaic: 0.75
  batch_size: 4
  device_batch_size: 4
  published_min_size: 0
trainer:
  default_root_dir: cauvis-demo/run
  devices: 1
  max_epochs: 4
