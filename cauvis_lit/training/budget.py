"""`minutes`: finding the length of a run that takes a given time, by timing a few of its steps."""

import time
from collections.abc import Callable, Iterable
from itertools import chain, count
from typing import Any

import torch
from lightning import Trainer

from cauvis_lit.data import DetectionData
from cauvis_lit.data.loaders import ImageBatches
from cauvis_lit.distributed.collectives import from_each_rank
from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.structures import Step
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.plan import Length
from cauvis_lit.training.speed.trial import autocast, loss_of

_TIMED_SHARE, _MAX_TIMED_SECONDS = 0.02, 20
_MARGIN = 0.92  # The rest of the time is for saving, the metrics and the report.


def length_until(
    deadline: float,
    module: DetectionModule,
    data: DetectionData,
    trainer: Trainer,
    interval: int | None,
) -> tuple[Length, float]:
    """The length of a run that ends by this `time.monotonic()`, and the seconds that it needs.

    If scoring leaves training less than half of the time, the run ends late. All ranks must call
    this, and get the same result. `interval` is the user's choice of epochs between validations.
    """
    timed = min(_TIMED_SHARE * (deadline - time.monotonic()), _MAX_TIMED_SECONDS)
    module.to(trainer.strategy.root_device)
    step, image = _step_seconds(module, data, trainer, timed), _image_seconds(module, data, trainer)
    ranks = from_each_rank((step, image / trainer.world_size, time.monotonic() - deadline))
    step, image, late = map(max, zip(*ranks, strict=True))
    scoring = [_scored_images(len(split), data, trainer) * image for split in data.domains.values()]
    seconds, epoch = -late * _MARGIN, data.steps_per_epoch(trainer)

    def with_time(training_s: float) -> tuple[Length, float]:
        steps = max(1, int(max(training_s, seconds / 2) / step))
        length = Length(steps, interval) if interval else Length.of(steps, epoch, step, scoring[0])
        return length, length.validations(epoch) * scoring[0] + sum(scoring)

    length, scoring_s = with_time(seconds - with_time(seconds)[1])
    return length, (length.steps * step + scoring_s) / _MARGIN


def _scored_images(images: int, data: DetectionData, trainer: Trainer) -> float:
    limit = trainer.limit_val_batches
    if isinstance(limit, int):
        return max(1, min(images, limit * data.device_batch_size * trainer.world_size))
    return max(1, limit * images)


def _step_seconds(
    module: DetectionModule, data: DetectionData, trainer: Trainer, seconds: float
) -> float:
    """It takes real steps, with their loading, and then restores the weights."""
    tensors = [*(p for p in module.parameters() if p.requires_grad), *module.buffers()]
    before = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    optimizer = module.build_optimizer()
    for group in optimizer.param_groups:
        group["lr"] = 0.0

    def take(step: Step) -> None:
        for batch in step.batches:
            loss_of(module, batch, DTYPES[trainer.precision]).backward()
        for weight in module.parameters():
            if weight.grad is not None:
                weight.grad.nan_to_num_(0, 0, 0)  # There is no loss scaler to skip an overflow.
        optimizer.step()
        optimizer.zero_grad()

    steps = chain.from_iterable(data.epoch_loader(epoch, trainer) for epoch in count())
    result = _mean_seconds(take, steps, seconds, module.device, at_least=3)
    for tensor, value in zip(tensors, before, strict=True):
        tensor.data.copy_(value)
    return result


def _image_seconds(module: DetectionModule, data: DetectionData, trainer: Trainer) -> float:
    source = next(iter(data.domains.values()))
    indices = [index % len(source) for index in range(data.device_batch_size)]
    if data.tile_size:  # One image is many passes.
        indices = indices[:1]
    batches, detector = ImageBatches(source.path, data.pipeline), module.detector.eval()

    def detect(_: int) -> None:
        with autocast(module.device, DTYPES[trainer.precision]):
            detector.detect(*batches[indices].inputs.on(module.device))

    result = _mean_seconds(detect, count(), 1, module.device, 1 if data.tile_size else 2)
    detector.train()
    return result / len(indices)


def _mean_seconds(
    action: Callable[[Any], None],
    items: Iterable[Any],
    seconds: float,
    device: torch.device,
    at_least: int,
) -> float:
    """The first call warms up, and counts only if it is the only one."""
    ends = [time.monotonic()]
    for item in items:
        action(item)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        ends.append(time.monotonic())
        if len(ends) > at_least and ends[-1] - ends[min(1, at_least - 1)] >= seconds:
            break
    return (ends[-1] - ends[1]) / (len(ends) - 2) if ends[2:] else ends[1] - ends[0]
