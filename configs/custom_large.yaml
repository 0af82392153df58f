# DINOv2-L on your own data (--data.root DIR), at the published size. The recipe is mini_plus's.
seed_everything: 0
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: vit_large_patch14_dinov2.lvd142m
      taps: [7, 11, 15, 23]
      low_rank: 16
      adapter:
        class_path: cauvis_lit.backbone.Cauvis
        init_args: {prompts: 1600}
  neck:
    class_path: cauvis_lit.backbone.SubPatch
  head:
    class_path: cauvis_lit.heads.DINO
    init_args:
      queries: 900
      encoder_layers: 6
      decoder_layers: 6
      hidden: 2048
      cell_matches: 4
      denoiser:
        class_path: cauvis_lit.heads.Denoiser
  loss:
    focal: {iou_power: 0.75}
  muon: true
  lr: 2.0e-4
  warmup_steps: 200
  lr_drop_fraction: 0.833333333  # After 10 of 12 epochs.
  average_decay: 0.999
data:
  reader:
    class_path: cauvis_lit.data.AnyFormat
  image_size: 640
  photometric: 0.5
  mosaic: 0.75
  batch_size: 8
  published_min_size: 0
trainer:
  max_epochs: 12
