# DINOv2-L on your own data (--data.root DIR), at the published size, with the stronger recipe.
base: [parts/cauvis_dino, parts/stronger_recipe]
seed_everything: 0
model:
  lr: 2.0e-4
  warmup_steps: 200
  lr_drop_fraction: 0.833333333  # After 10 of 12 epochs.
  average_decay: 0.999
data:
  reader: {class_path: cauvis_lit.data.AnyFormat}
  image_size: 640
  batch_size: 8
  published_min_size: 0
trainer:
  max_epochs: 12
