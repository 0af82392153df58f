# The Single-DGOD benchmark: clear days to train on, and five domains to score.
data:
  root: data/Single-DGOD
  reader:
    class_path: cauvis_lit.data.SingleDGOD
  classes: [bus, bike, car, motor, person, rider, truck]
  published_min_size: 32
