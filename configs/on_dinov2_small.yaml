# on_dinov2 with DINOv2-S, for the mini configs.
# Add it to a complete config: --config mini_dn_detr --config on_dinov2_small
base: on_dinov2
model:
  backbone:
    init_args:
      name: vit_small_patch14_dinov2.lvd142m
      taps: [11]
      adapter:
        init_args: {prompts: 100}
data:
  image_size: 256
