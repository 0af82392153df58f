# DINOv2-B on your own data (--data.root DIR), for one GPU. The recipe is mini_plus's.
seed_everything: 0
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: vit_base_patch14_dinov2.lvd142m
      taps: [3, 5, 7, 11]
      low_rank: 16
      adapter:
        class_path: cauvis_lit.backbone.Cauvis
        init_args: {prompts: 100}
  neck:
    class_path: cauvis_lit.backbone.SubPatch
  head:
    class_path: cauvis_lit.heads.DINO
    init_args:
      queries: 300
      encoder_layers: 3
      decoder_layers: 3
      hidden: 1024
      cell_matches: 4
      denoiser:
        class_path: cauvis_lit.heads.Denoiser
  loss:
    focal: {iou_power: 0.75}
  muon: true
  lr: 4.0e-4
  warmup_steps: 100
  lr_drop_fraction: 0.833333333  # After 10 of 12 epochs.
  average_decay: 0.998
data:
  reader:
    class_path: cauvis_lit.data.AnyFormat
  image_size: 512
  photometric: 0.5
  mosaic: 0.75
  batch_size: 8
  published_min_size: 0
trainer:
  max_epochs: 12
