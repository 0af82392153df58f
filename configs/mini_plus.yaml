# mini with the recipe of docs/recipe.md: the same ViT, input size and number of steps.
base: [mini, parts/stronger_recipe]
model:
  head:
    init_args: {decoder_layers: 3}
  lr: 1.0e-3
  warmup_steps: 50
  average_decay: 0.998
