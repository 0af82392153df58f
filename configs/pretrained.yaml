# A detector of the transformers library (--model.name HUB_ID) on your own data (--data.root DIR).
model:
  aliases:  # Other names for COCO's classes, such as Pascal VOC's and BDD100K's.
    aeroplane: airplane
    bike: bicycle
    motor: motorcycle
    motorbike: motorcycle
    pedestrian: person
    sofa: couch
    tvmonitor: tv
  lr: 5.0e-5
  warmup_steps: 50
  lr_drop_fraction: 0.833333333  # After 10 of 12 epochs.
  average_decay: 0.998
data:
  reader: {class_path: cauvis_lit.data.AnyFormat}
  image_size: null  # The model's own.
  batch_size: 4
  published_min_size: 0
  photometric: 0.5
trainer:
  max_epochs: 12
