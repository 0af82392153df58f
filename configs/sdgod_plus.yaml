# sdgod with the recipe of docs/recipe.md. It has not been trained on the benchmark.
base: [sdgod, parts/stronger_recipe]
model:
  lr: 2.0e-4
  warmup_steps: 500
  average_decay: 0.9995
