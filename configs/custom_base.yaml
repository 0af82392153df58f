# DINOv2-B on your own data (--data.root DIR), for one GPU.
base: custom_large
model:
  backbone:
    init_args:
      name: vit_base_patch14_dinov2.lvd142m
      taps: [3, 5, 7, 11]
      adapter: {init_args: {prompts: 100}}
  head:
    init_args: {queries: 300, encoder_layers: 3, decoder_layers: 3, hidden: 1024}
  lr: 4.0e-4
  warmup_steps: 100
  average_decay: 0.998
data:
  image_size: 512
