# DAB-DETR at a size for a CPU, for photographs at half of the benchmark's size.
base: [dab_detr, parts/mini_resnet]
