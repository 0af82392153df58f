# sdgod_paper.yaml at a size for a CPU: mini.yaml with the adapter that the paper describes.
seed_everything: 0
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: vit_small_patch14_dinov2.lvd142m
      taps: [3, 5, 7, 11]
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
      queries: 100
      encoder_layers: 2
      decoder_layers: 2
      hidden: 512
      denoiser:
        class_path: cauvis_lit.heads.Denoiser
  lr: 2.0e-4
  lr_drop_fraction: 0.666666667  # After 2 of 3 epochs.
data:
  root: data/Single-DGOD
  reader:
    class_path: cauvis_lit.data.SingleDGOD
  classes: [bus, bike, car, motor, person, rider, truck]
  image_size: 256
  batch_size: 2
  device_batch_size: 2
  published_min_size: 16
trainer:
  max_epochs: 3
