# A frozen DINOv2-L with Cauvis, and its last map at a stride of 16, in place of the ResNet.
# Add it to a complete config: --config dn_detr --config on_dinov2
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: vit_large_patch14_dinov2.lvd142m
      taps: [23]
      adapter:
        class_path: cauvis_lit.backbone.Cauvis
        init_args: {prompts: 1600}
  neck:
    class_path: cauvis_lit.backbone.Pyramid
    init_args: {scales: [1]}
data:
  image_size: 640
  longest_side: null
  multi_scale: false
