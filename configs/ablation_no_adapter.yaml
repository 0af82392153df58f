# The frozen ViT alone.
# Add it to a complete config: --config sdgod_paper --config ablation_no_adapter
model:
  backbone:
    init_args:
      adapter: null
