# What `cauvis-lit demo` trains: a small detector, on the shapes that the command draws.
base: custom_small
model:
  backbone:
    init_args:
      taps: [3, 7, 11]
      adapter: {init_args: {prompts: 16}}
  neck:
    init_args: {dim: 128, scales: [2, 1]}
  head:
    init_args:
      queries: 30
      encoder_layers: 1
      decoder_layers: 2
      hidden: 256
      heads: 4
      denoiser: {init_args: {pairs: 20}}
  warmup_steps: 20
  lr_drop_fraction: 0.75  # After 3 of 4 epochs.
data:
  root: cauvis-demo/data
  reader:
    class_path: cauvis_lit.data.VOC
    init_args:
      train: clear/ImageSets/Main/train.txt
      domains:
        clear: clear/ImageSets/Main/test.txt
        foggy: foggy/ImageSets/Main/test.txt
  classes: [disc, square, triangle]
  image_size: 128
trainer:
  default_root_dir: cauvis-demo/run
  devices: 1
  max_epochs: 4
