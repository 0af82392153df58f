"""The LightningDataModule."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import lightning
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader, Dataset

from cauvis_lit.data.base import BaseDetectionData
from cauvis_lit.data.loaders import (
    ImageBatches,
    TrainingSteps,
    default_workers,
    make_loader,
    measure_range,
)
from cauvis_lit.data.mirroring import choose_flip_probability
from cauvis_lit.data.pixel_range import PixelRange
from cauvis_lit.data.sampler import RankSampler, Share, StepPlan, deal_batches, run_length, share_of
from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.errors import UserError
from cauvis_lit.structures import Step

_Runner = lightning.Trainer | lightning.Fabric


class DetectionData(BaseDetectionData, lightning.LightningDataModule):
    """Loads the splits in batches. See `BaseDetectionData` for the arguments.

    One training batch, as Lightning counts them, is one optimiser step. Its images and their
    augmentation depend only on the seed and the step's number.
    """

    trainer: lightning.Trainer
    _has_pixel_range = False  # Whether `set_pixel_range` was called.

    @cached_property
    def pipeline(self) -> Pipeline:
        """Resizes and batches images for inference."""
        return Pipeline(
            self.image_size,
            longest_side=self.longest_side,
            pixel_range=self._given_range,
            tile_size=self.tile_size,
        )

    def set_pixel_range(self, pixel_range: PixelRange | None) -> None:
        """Use this range, and do not measure one. None means that the images are 8-bit."""
        self.pipeline.pixel_range, self._has_pixel_range = pixel_range, True

    def setup(self, stage: str) -> None:
        if stage == "fit" and self._given_range is None and not self._has_pixel_range:
            self.set_pixel_range(measure_range(self.training_split))

    @property
    def steps_over_all_images(self) -> int:
        return math.ceil(len(self.training_split) / self.batch_size)

    def steps_per_epoch(self, runner: _Runner | None) -> int:
        steps, limit = self.steps_over_all_images, getattr(runner, "limit_train_batches", 1.0)
        return min(steps, limit) if isinstance(limit, int) else int(steps * limit)

    def total_steps(self, runner: _Runner | None) -> int:
        """The optimiser steps of the whole run, or 0 if it has no limit."""
        epochs, steps = self.limits
        if isinstance(runner, lightning.Trainer):
            epochs, steps = runner.max_epochs or -1, runner.max_steps
        return run_length(epochs, steps, self.steps_per_epoch(runner))

    def pass_size(self, runner: _Runner) -> int:
        """The images of this rank's first forward pass in a whole step."""
        share = share_of(self.batch_size, runner.global_rank, runner.world_size)
        return max(1, min(self.device_batch_size, share.stop - share.start))

    def check_validation_limit(self, trainer: lightning.Trainer) -> None:
        """Lightning would refuse this only at the domain's first validation, after training."""
        limit, ranks = trainer.limit_val_batches, trainer.num_devices * trainer.num_nodes
        for name, split in self.domains.items():
            if 0 < limit * len(deal_batches(len(split), self.device_batch_size, 0, ranks)) < 1:
                raise UserError(f"trainer.limit_val_batches: {limit} of {name} is not one batch")

    def train_dataloader(self) -> DataLoader[Any]:
        """Each pass starts at the Trainer's `global_step`, so a resumed run repeats no image."""
        trainer = self.trainer
        plan, steps = self._plan(trainer), self.steps_per_epoch(trainer)

        def rest_of_epoch() -> list[Share]:
            epoch, done = divmod(trainer.global_step, max(1, steps))
            return plan.epoch(epoch)[done:steps]

        sampler = RankSampler(self.steps_over_all_images, rest_of_epoch)
        return self.loader(self.training_steps(trainer), sampler, trainer)

    def val_dataloader(self) -> list[DataLoader[Any]]:
        """A loader for each domain. During training, only the source domain is validated."""
        loaders = self.predict_dataloader()
        return loaders[:1] if self.trainer.state.fn == TrainerFn.FITTING else loaders

    def predict_dataloader(self) -> list[DataLoader[Any]]:
        """A loader for each domain."""
        trainer, loaders = self.trainer, []
        for split in self.domains.values():
            ranks = trainer.global_rank, trainer.world_size
            batches = deal_batches(len(split), self.device_batch_size, *ranks)
            loaders.append(self.loader(ImageBatches(split.path, self.pipeline), batches, trainer))
        return loaders

    def transfer_batch_to_device(self, batch: Any, device: torch.device, loader: int) -> Any:
        if isinstance(batch, Step):
            return batch  # The module moves one forward pass at a time.
        return super().transfer_batch_to_device(batch, device, loader)

    def epoch_loader(self, epoch: int, fabric: _Runner) -> DataLoader[Any]:
        """For your own loop: this rank's share of each optimiser step of the epoch."""
        return self.loader(self.training_steps(fabric), self._plan(fabric).epoch(epoch), fabric)

    def loader(
        self, dataset: Dataset[Any], plan: Sequence[Any] | RankSampler, runner: _Runner
    ) -> DataLoader[Any]:
        device, workers = runner.strategy.root_device, self.num_workers
        if workers is None:
            ranks_on_node = len(getattr(runner.strategy, "parallel_devices", [device]))
            workers = default_workers(device, ranks_on_node) if len(plan) > 1 else 0
        return make_loader(dataset, plan, workers, device)

    def training_steps(self, runner: _Runner | None = None) -> TrainingSteps:
        """The dataset that loads and augments the images of a step."""
        self.setup("fit")
        pipeline = Pipeline(
            self.image_size,
            choose_flip_probability(self.flip_probability, self.classes),
            self.pipeline.longest_side,
            self.multi_scale,
            self.photometric,
            [build() for build in self.transforms],
            self.pipeline.pixel_range,
            self.tile_size,
            self.crop_size,
        )
        length = self.total_steps(runner), self.steps_per_epoch(runner)
        return TrainingSteps(self.training_split, pipeline, self.seed, self.mosaic, *length)

    def _plan(self, runner: _Runner) -> StepPlan:
        return StepPlan(
            len(self.training_split),
            self.seed,
            self.batch_size,
            self.device_batch_size,
            runner.global_rank,
            runner.world_size,
            seed_each_image=self.automatic_passes,
        )
