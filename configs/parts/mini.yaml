# What the mini configs share: a small head and a short run, on photographs at half size.
model:
  head:
    init_args: {queries: 100, encoder_layers: 2, decoder_layers: 2, hidden: 512}
  lr: 2.0e-4
  lr_drop_fraction: 0.666666667  # After 2 of 3 epochs.
data:
  image_size: 256
  batch_size: 2
  device_batch_size: 2
  published_min_size: 16
trainer:
  max_epochs: 3
