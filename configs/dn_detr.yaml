# DN-DETR on a ResNet-50, with its paper's recipe, on the Single-DGOD benchmark.
base: dab_detr
model:
  head:
    init_args:
      patterns: 1  # The paper's embedding of the "unknown" label.
      denoiser:
        class_path: cauvis_lit.heads.Denoiser
        init_args: {groups: 5, far_copies: false, label_noise: 0.2, box_noise: 0.4}
