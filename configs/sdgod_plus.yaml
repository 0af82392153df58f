# sdgod.yaml with the recipe of docs/recipe.md. It has not yet been trained on the benchmark.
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
  warmup_steps: 500
  lr_drop_fraction: 0.916666667  # After 11 of 12 epochs.
  average_decay: 0.9995
data:
  root: data/Single-DGOD
  reader:
    class_path: cauvis_lit.data.SingleDGOD
  classes: [bus, bike, car, motor, person, rider, truck]
  image_size: 640
  photometric: 0.5
  mosaic: 0.75
  batch_size: 8
  published_min_size: 32
trainer:
  max_epochs: 12
