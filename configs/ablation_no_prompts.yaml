# Cauvis without prompts or attention: its branches read the tokens.
# Add it to a complete config: --config sdgod_paper --config ablation_no_prompts
model:
  backbone:
    init_args:
      adapter:
        init_args: {prompts: 0}
