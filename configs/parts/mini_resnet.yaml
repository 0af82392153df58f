# The mini size for the DETR family.
base: parts/mini
model:
  backbone:
    init_args: {name: resnet18.tv_in1k}
data:
  longest_side: 427
