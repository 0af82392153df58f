"""Chooses `data.device_batch_size` from a GPU's free memory."""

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
    """Set and return `data.device_batch_size`, unless the user set it. All ranks must call this.

    Args:
        module: It is moved to the device.
        data: Changed in place.
        device: This rank's device.
        dtype: The type that autocast uses.
        graphs: Whether CUDA graphs are used. They keep one pass's memory, which doubles the need.
        before: The size that a resumed run started with. It is kept if it still fits.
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
        most = math.ceil(
            share / math.ceil(share / most)
        )  # The same number of passes, of equal size.
    data.device_batch_size = min(most, data.batch_size)
    return data.device_batch_size


def size_inference_passes(
    detector: Detector, data: DetectionData, device: torch.device, dtype: torch.dtype
) -> None:
    """Set `data.device_batch_size` for inference, unless the user set it."""
    if not data.automatic_passes or device.type != "cuda":
        return

    def trial() -> None:
        with autocast(device, dtype):
            detector.detect(*random_images(data, 1, data.pipeline.longest_side).on(device))

    detector.to(device).eval()
    data.device_batch_size = max(1, min(_images_that_fit(trial, device, 0), data.batch_size))


def _images_that_fit(trial: Callable[[], None], device: torch.device, reserved: int) -> int:
    """How many images fit on every rank, judged by the peak memory of a trial on one."""
    torch.cuda.reset_peak_memory_stats(device)
    start = torch.cuda.memory_allocated(device)
    with torch.compiler.set_stance("force_eager"):  # Compiling for this size would be wasted.
        trial()
    each = torch.cuda.max_memory_allocated(device) - start
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return min(from_each_rank(int((_USED * free - reserved) / each)))
