# DINOv2-S with a light head that learns quickly. On a CPU, fit plans its runs from this config.
base: custom_small
model:
  head:
    class_path: cauvis_lit.heads.TwoStage
    init_args: {queries: 300, encoder_layers: 1, decoder_layers: 2, hidden: 512}
  low_rank_lr_scale: 0.2
