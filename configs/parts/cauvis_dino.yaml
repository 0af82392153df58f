# The published detector: a frozen DINOv2-L with Cauvis, a feature pyramid and a DINO head.
model:
  backbone:
    class_path: cauvis_lit.backbone.FrozenViT
    init_args:
      name: vit_large_patch14_dinov2.lvd142m
      taps: [7, 11, 15, 23]
      adapter:
        class_path: cauvis_lit.backbone.Cauvis
        init_args: {prompts: 1600}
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
