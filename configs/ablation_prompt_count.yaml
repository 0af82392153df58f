# Cauvis with 25 prompts.
# Add it to a complete config: --config sdgod_paper --config ablation_prompt_count
model:
  backbone:
    init_args:
      adapter:
        init_args: {prompts: 25}
