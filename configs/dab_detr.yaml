# DAB-DETR on a ResNet-50, with its paper's recipe, on the Single-DGOD benchmark.
base: parts/single_dgod
seed_everything: 0
model:
  backbone:
    class_path: cauvis_lit.backbone.ResNet
    init_args: {name: resnet50.tv_in1k}
  neck:
    class_path: cauvis_lit.backbone.Projection
  head:
    class_path: cauvis_lit.heads.DABDETR
    init_args: {queries: 300, encoder_layers: 6, decoder_layers: 6, hidden: 2048}
  lr: 1.0e-4
  lr_drop_fraction: 0.8  # After 40 of 50 epochs.
data:
  image_size: 800
  longest_side: 1333
  multi_scale: true
  batch_size: 16
  device_batch_size: 2
trainer:
  max_epochs: 50
