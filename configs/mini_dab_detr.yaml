# DAB-DETR at a size for a CPU, for photographs at half of the benchmark's size.
seed_everything: 0
model:
  backbone:
    class_path: cauvis_lit.backbone.ResNet
    init_args:
      name: resnet18.tv_in1k
  neck:
    class_path: cauvis_lit.backbone.Projection
  head:
    class_path: cauvis_lit.heads.DABDETR
    init_args:
      queries: 100
      encoder_layers: 2
      decoder_layers: 2
      hidden: 512
  lr: 2.0e-4
  lr_drop_fraction: 0.666666667  # After 2 of 3 epochs.
data:
  root: data/Single-DGOD
  reader:
    class_path: cauvis_lit.data.SingleDGOD
  classes: [bus, bike, car, motor, person, rider, truck]
  image_size: 256
  longest_side: 427
  multi_scale: true
  batch_size: 2
  device_batch_size: 2
  published_min_size: 16
trainer:
  max_epochs: 3
