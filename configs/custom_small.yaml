# DINOv2-S on your own data (--data.root DIR), at a size for a CPU.
base: custom_base
model:
  backbone:
    init_args: {name: vit_small_patch14_dinov2.lvd142m}
  head:
    init_args: {queries: 100, encoder_layers: 2, hidden: 512}
  lr: 1.0e-3
  warmup_steps: 50
data:
  image_size: 256
  batch_size: 4
  device_batch_size: 4
