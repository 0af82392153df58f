"""Choosing the images of a forward pass from a GPU's free memory."""

import math
from collections.abc import Callable

import torch

from cauvis_lit.data import DetectionData
from cauvis_lit.detector import Detector
from cauvis_lit.distributed.collectives import count_ranks, from_each_rank
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.speed.trial import autocast, loss_of, random_images, with_random_boxes

_USED = 0.8  # Of the free memory. The rest is for crowded images, fragmentation and NCCL.
_COPIES = 6  # Of the trained weights: gradients, two moments, DDP's buckets, and two to average.


def size_training_passes(
    module: DetectionModule,
    data: DetectionData,
    device: torch.device,
    dtype: torch.dtype,
    graphs: bool = False,
    before: int | None = None,
) -> int | None:
    """Set and return `data.device_batch_size`, if it is left to us. All ranks call this together.

    Args:
        module: It is moved to the device.
        data: Changed in place.
        device: This rank's.
        dtype: Of autocast.
        graphs: Whether CUDA graphs hold a pass's memory, so that any other pass needs its own.
        before: What a resumed run chose at its start, which stays unless it no longer fits.
    """
    if not data.automatic_passes or device.type != "cuda":
        return before

    def trial() -> None:
        inputs = random_images(data, 1, data.pipeline.longest_side)
        loss_of(module, with_random_boxes(data, inputs), dtype).backward()
        module.zero_grad()

    module.to(device)
    reserved = _COPIES * sum(p.nbytes for p in module.parameters() if p.requires_grad)
    most = max(1, _images_that_fit(trial, device, reserved) // (1 + graphs))
    share = math.ceil(data.batch_size / count_ranks())
    if before and before <= most:
        most = before
    elif most < share:
        most = math.ceil(share / math.ceil(share / most))  # As few passes, but even ones.
    data.device_batch_size = min(most, data.batch_size)
    return data.device_batch_size


def size_inference_passes(
    detector: Detector, data: DetectionData, device: torch.device, dtype: torch.dtype
) -> None:
    """The same for commands that do not train."""
    if not data.automatic_passes or device.type != "cuda":
        return

    def trial() -> None:
        with autocast(device, dtype):
            detector.detect(*random_images(data, 1, data.pipeline.longest_side).on(device))

    detector.to(device).eval()
    data.device_batch_size = max(1, min(_images_that_fit(trial, device, 0), data.batch_size))


def _images_that_fit(trial: Callable[[], None], device: torch.device, reserved: int) -> int:
    """By the peak of a trial on one image, on the rank where they are fewest."""
    torch.cuda.reset_peak_memory_stats(device)
    start = torch.cuda.memory_allocated(device)
    with torch.compiler.set_stance("force_eager"):  # Compiling for this size would be wasted.
        trial()
    each = torch.cuda.max_memory_allocated(device) - start
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return min(from_each_rank(int((_USED * free - reserved) / each)))
