# DETR on a ResNet-50, with its paper's recipe, on the Single-DGOD benchmark.
base: dab_detr
model:
  head:
    class_path: cauvis_lit.heads.DETR
    init_args: {queries: 100, encoder_layers: 6, decoder_layers: 6, hidden: 2048}
  loss:
    matcher: {class_weight: 1}
  lr_drop_fraction: 0.666666667  # After 200 of 300 epochs.
data:
  batch_size: 64
trainer:
  max_epochs: 300
