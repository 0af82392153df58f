"""Datasets that turn lists of image indices into batches, and their DataLoader."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cauvis_lit.data.images import read_image, read_pixels
from cauvis_lit.data.mosaic import Mosaics
from cauvis_lit.data.pixel_range import PixelRange, find_range
from cauvis_lit.data.random_tile import random_tile
from cauvis_lit.data.sampler import RankSampler, Share, derive_seed
from cauvis_lit.data.split import Split
from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.data.workers import start_worker, worker_context
from cauvis_lit.structures import ImageBatch, Step, Targets, TrainingBatch
from cauvis_lit.utils.cores import usable_cores

_MEASURED_IMAGES = 64


class TrainingSteps(Dataset[Step]):
    """Each sample's randomness comes from the run's seed, the epoch and the image's index."""

    def __init__(
        self,
        split: Split,
        pipeline: Pipeline,
        seed: int,
        mosaic: float = 0.0,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        self.run_length = total_steps, steps_per_epoch
        self.split, self.pipeline, self.seed, self.mosaic = split, pipeline, seed, mosaic
        self.mosaics = Mosaics(split, pipeline) if mosaic else None

    def __getitem__(self, share: Share) -> Step:
        batches = [self._batch(indices, share.epoch) for indices in share.batches]
        for batch, indices in zip(batches, share.batches, strict=True):
            if share.seed_each_image and len(indices) > 1:
                batch.targets.seeds = [derive_seed(self.seed, share.epoch, i, 1) for i in indices]
        return Step(batches, share.epoch, share.idle, *self.run_length)

    def _batch(self, indices: list[int], epoch: int) -> TrainingBatch:
        samples = [self._sample(index, derive_seed(self.seed, epoch, index)) for index in indices]
        images, boxes, labels = zip(*samples, strict=True)
        seed = derive_seed(self.seed, epoch, indices[0], 1)
        pixels, extents = self.pipeline.stack(images)
        return TrainingBatch(pixels, Targets.pad(labels, boxes), seed, extents)

    def _sample(self, index: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        random = np.random.default_rng([seed, 2])  # The pipeline uses other streams.
        if self.mosaics and random.random() < self.mosaic:
            return self.pipeline.augment(*self.mosaics.draw(random), seed)
        truth = self.split.boxes_of(index)
        truth = truth.take(~truth.difficult)
        image = read_image(self.split.path(index), self.pipeline.pixel_range)
        if self.pipeline.tile or self.pipeline.crops:
            image, truth = random_tile(image, truth, self.pipeline.view_shape(image), random)
        return self.pipeline.augment(image, truth.boxes, truth.labels, seed)


class ImageBatches(Dataset[ImageBatch]):
    def __init__(self, path_of: Callable[[int], Path], pipeline: Pipeline) -> None:
        self.path_of, self.pipeline = path_of, pipeline

    def __getitem__(self, indices: list[int]) -> ImageBatch:
        images = [read_image(self.path_of(index), self.pipeline.pixel_range) for index in indices]
        return ImageBatch(self.pipeline.batch(images), indices)


def measure_range(split: Split) -> PixelRange | None:
    """The range of pixel values in a sample of the split's images, unless they are all 8-bit."""
    paths = [path for path in map(split.path, range(len(split))) if path.suffix.lower() != ".jpg"]
    chosen = np.random.default_rng(0).permutation(len(paths))[:_MEASURED_IMAGES]
    return find_range(read_pixels(paths[index]) for index in chosen)


def make_loader(
    dataset: Dataset[Any], plan: Sequence[Any] | RankSampler, workers: int, device: torch.device
) -> DataLoader[Any]:
    """Loads `dataset[item]` for each item of the plan."""
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=plan if isinstance(plan, RankSampler) else RankSampler(len(plan), plan.__iter__),
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        worker_init_fn=start_worker,
        multiprocessing_context=worker_context() if workers else None,
    )


def default_workers(device: torch.device, ranks_on_node: int) -> int:
    """Enough to feed a GPU. A model on the CPU needs few workers, and needs the cores itself."""
    share = usable_cores() // ranks_on_node
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":  # Each task may have cores of its own.
        share = int(os.environ.get("SLURM_CPUS_PER_TASK", share))
    return min(2, share // 8) if device.type == "cpu" else max(1, min(8, share - 1))


def _unchanged(item: Any) -> Any:
    return item
