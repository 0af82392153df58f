# DETR at a size for a CPU, for photographs at half of the benchmark's size.
base: [detr, parts/mini_resnet]
model:
  head:
    init_args: {dropout: 0}  # In a short run, dropout keeps the queries from specialising.
