# Cauvis without its Fourier branch.
# Add it to a complete config: --config sdgod_paper --config ablation_no_fourier
model:
  backbone:
    init_args:
      adapter:
        init_args: {fourier_branch: false}
