# DETR on a ResNet-50, with its paper's recipe, on the Single-DGOD benchmark.
seed_everything: 0
model:
  backbone:
    class_path: cauvis_lit.backbone.ResNet
    init_args:
      name: resnet50.tv_in1k
  neck:
    class_path: cauvis_lit.backbone.Projection
  head:
    class_path: cauvis_lit.heads.DETR
    init_args:
      queries: 100
      encoder_layers: 6
      decoder_layers: 6
      hidden: 2048
  loss:
    matcher: {class_weight: 1}
  lr: 1.0e-4
  lr_drop_fraction: 0.666666667  # After 200 of 300 epochs.
data:
  root: data/Single-DGOD
  reader:
    class_path: cauvis_lit.data.SingleDGOD
  classes: [bus, bike, car, motor, person, rider, truck]
  image_size: 800
  longest_side: 1333
  multi_scale: true
  batch_size: 64
  device_batch_size: 2
  published_min_size: 32
trainer:
  max_epochs: 300
