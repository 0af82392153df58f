# sdgod.yaml with the adapter that the Cauvis paper describes, in place of the one its code runs.
seed_everything: 0
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: vit_large_patch14_dinov2.lvd142m
      taps: [7, 11, 15, 23]
      adapter:
        class_path: cauvis_lit.backbone.Cauvis
        init_args:
          prompts: 100
          prompt_std: 1.0
          projections: qkv
          svd: soft
          svd_threshold: 0.5
          branch_input: R+X
          activation: sigmoid
          filter: high_2d
          filter_cutoff: 0.2
  neck:
    class_path: cauvis_lit.backbone.Pyramid
  head:
    class_path: cauvis_lit.heads.DINO
    init_args:
      queries: 900
      encoder_layers: 6
      decoder_layers: 6
      hidden: 2048
      denoiser:
        class_path: cauvis_lit.heads.Denoiser
  lr: 1.0e-4
  lr_drop_fraction: 0.916666667  # After 11 of 12 epochs.
data:
  root: data/Single-DGOD
  reader:
    class_path: cauvis_lit.data.SingleDGOD
  classes: [bus, bike, car, motor, person, rider, truck]
  image_size: 640
  batch_size: 8
  published_min_size: 32
trainer:
  max_epochs: 12
