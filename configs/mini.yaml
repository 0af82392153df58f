# The published detector at a size for a CPU, for photographs at half of the benchmark's size.
base: [sdgod, parts/mini]
model:
  backbone:
    init_args:
      name: vit_small_patch14_dinov2.lvd142m
      taps: [3, 5, 7, 11]
      adapter:
        init_args: {prompts: 100}
