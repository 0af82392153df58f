"""A training pass on random images, for timing, measuring memory and capturing graphs."""

import torch

from cauvis_lit.data import DetectionData
from cauvis_lit.sizes import Size, width_and_height
from cauvis_lit.structures import Inputs, Targets, TrainingBatch
from cauvis_lit.training.module import DetectionModule

_BOXES = 14  # In each image: about the benchmark's mean.


def random_images(data: DetectionData, count: int, size: Size | None = None) -> Inputs:
    width, height = width_and_height(size or data.image_size)
    pixels, extents = data.pipeline.stack(
        torch.randint(256, (count, 3, height, width)).byte().unbind()
    )
    return Inputs(pixels, torch.tensor([[width, height]] * count), extents)


def with_random_boxes(data: DetectionData, inputs: Inputs) -> TrainingBatch:
    count = len(inputs.images)
    sides = 0.02 + 0.25 * torch.rand(count, _BOXES, 2)
    boxes = torch.cat([0.7 * torch.rand_like(sides) + sides / 2, sides], -1)
    labels = torch.randint(len(data.classes), boxes.shape[:2])
    targets = Targets.pad(list(labels), list(boxes))
    if data.automatic_passes and count > 1:
        targets.seeds = torch.randint(2**31, (count,)).tolist()
    return TrainingBatch(inputs.images, targets, int(labels.sum()), inputs.extents)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False)


def loss_of(module: DetectionModule, batch: TrainingBatch, dtype: torch.dtype) -> torch.Tensor:
    """The loss of one forward pass, without Lightning and without other ranks."""
    device = module.device
    counts = module.detector.head.count_positives(batch.targets)
    positives = {name: torch.tensor(count, device=device) for name, count in counts.items()}
    extents = None if batch.extents is None else batch.extents.to(device)
    torch.manual_seed(batch.seed)
    with autocast(device, dtype):
        losses = module(batch.images.to(device), batch.targets, positives, extents)
    return torch.cat(list(losses.values())).sum()
