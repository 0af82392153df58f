# mini.yaml with the recipe of docs/recipe.md: the same ViT, input size and images seen.
seed_everything: 0
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: vit_small_patch14_dinov2.lvd142m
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
      queries: 100
      encoder_layers: 2
      decoder_layers: 3
      hidden: 512
      cell_matches: 4
      denoiser:
        class_path: cauvis_lit.heads.Denoiser
  loss:
    focal: {iou_power: 0.75}
  muon: true
  lr: 1.0e-3
  warmup_steps: 50
  lr_drop_fraction: 0.666666667  # After 2 of 3 epochs.
  average_decay: 0.998
data:
  root: data/Single-DGOD
  reader:
    class_path: cauvis_lit.data.SingleDGOD
  classes: [bus, bike, car, motor, person, rider, truck]
  image_size: 256
  photometric: 0.5
  mosaic: 0.75
  batch_size: 2
  device_batch_size: 2
  published_min_size: 16
trainer:
  max_epochs: 3
