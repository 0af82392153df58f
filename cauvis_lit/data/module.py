"""The LightningDataModule."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader, Dataset

from cauvis_lit.data.checks.holdout import SeenImages
from cauvis_lit.data.class_names import normalise
from cauvis_lit.data.formats.any_format import AnyFormat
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
from cauvis_lit.data.split import Reader, Split
from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.errors import UserError, require_fraction, require_not_negative, require_positive
from cauvis_lit.structures import Size, Step, width_and_height

_MIN_TILE = 32
_Runner = lightning.Trainer | lightning.Fabric
# With fewer types, jsonargparse would replace an item such as 1.5 with the whole list.
_Names = list[str | int | float | bool | None] | str


class DetectionData(lightning.LightningDataModule):
    """One training split, and a validation split for each domain.

    One training batch, as Lightning counts them, is one optimiser step. Its images and their
    augmentation depend only on the seed and the step's number.

    Args:
        root: The data's folder.
        reader: Reads the data's format.
        classes: The class names, in the order of the model's outputs. By default, the data's.
        image_size: Images are resized to a square of this side, or to this [width, height], unless
            `longest_side` is set.
        batch_size: The images in one optimiser step, over all devices.
        device_batch_size: The most images in one forward pass. By default, `fit` takes as many as
            fit in a GPU's free memory, and 1 on a CPU; the result then does not depend on it.
        flip_probability: The probability of mirroring a training image. By default 0.5, or 0 if a
            class name tells left from right.
        published_min_size: `ap50_published` ignores boxes with a side under this many pixels.
        num_workers: Loader processes for each device. By default, what suits the machine.
        seed: Fixes the order of the images and their augmentation.
        longest_side: If set, images keep their aspect ratio and batches are padded. The shorter
            side becomes `image_size`, or less if the longer side would exceed this.
        multi_scale: DETR's augmentation. Half of the training images are cropped, and with
            `longest_side` the shorter side is drawn from 0.6 to 1 times `image_size`.
        domains: More domains to score, as a mapping from a name to the folder of an export.
        photometric: The probability of changing an image's lighting, contrast, blur and noise.
        mosaic: The probability of replacing a training image with a mosaic of four crops, which
            favour rare classes.
        pixel_range: The values that become black and white in images that are not 8-bit. By
            default they are measured on the training images, and checkpoints keep them.
        transforms: albumentations transforms, each by `class_path`. They run on every training
            image before it is resized, and geometric ones move the boxes too.
        limits: `max_epochs` and `max_steps`, for a loop that has no Trainer to ask.
        tile_size: If set, images are cut into overlapping tiles of this side or [width, height], in
            their own pixels, and each tile is resized to `image_size`. It is for small objects.
    """

    trainer: lightning.Trainer

    def __init__(
        self,
        root: str | None,
        reader: Reader,
        classes: _Names | None = None,
        image_size: Size = 640,
        batch_size: int = 8,
        device_batch_size: int | None = None,
        flip_probability: float | None = None,
        published_min_size: float = 32.0,
        num_workers: int | None = None,
        seed: int = 0,
        longest_side: int | None = None,
        multi_scale: bool = False,
        domains: dict[str, str] | None = None,
        photometric: float = 0.0,
        mosaic: float = 0.0,
        pixel_range: tuple[float, float] | None = None,
        transforms: Sequence[Callable[[], Any]] = (),
        limits: tuple[int, int] = (-1, -1),
        tile_size: Size | None = None,
    ) -> None:
        super().__init__()
        require_positive(
            "data", image_size=min(width_and_height(image_size)), batch_size=batch_size
        )
        if tile_size is not None and min(width_and_height(tile_size)) < _MIN_TILE:
            raise UserError(f"data.tile_size: a side must be {_MIN_TILE} pixels or more")
        self.automatic_passes = device_batch_size is None
        device_batch_size = 1 if device_batch_size is None else device_batch_size
        require_positive("data", device_batch_size=device_batch_size)
        require_not_negative("data", published_min_size=published_min_size)
        require_not_negative("data", num_workers=num_workers or 0)
        require_fraction("data", flip_probability=flip_probability or 0, photometric=photometric)
        require_fraction("data", mosaic=mosaic)
        if longest_side is not None:
            if not isinstance(image_size, int):
                raise UserError("data.longest_side: with it, data.image_size must be one number")
            if longest_side < image_size:
                raise UserError(
                    f"data.longest_side: {longest_side} is under image_size, {image_size}"
                )
        if pixel_range and not 0 < pixel_range[1] - pixel_range[0] < math.inf:
            raise UserError(f"data.pixel_range: {list(pixel_range)} is not [lowest, highest]")
        self._classes = None if classes is None else _class_list(classes)
        self.root, self.reader = Path(root).expanduser() if root else None, reader
        self.added = {name: Path(folder).expanduser() for name, folder in (domains or {}).items()}
        self.image_size, self.limits = image_size, limits
        self.flip_probability, self.multi_scale = flip_probability, multi_scale
        self.photometric, self.mosaic, self.transforms = photometric, mosaic, transforms
        self.pipeline = Pipeline(
            image_size, longest_side=longest_side, pixel_range=pixel_range, tile_size=tile_size
        )
        """Resizes and batches images for inference."""
        self._has_pixel_range = pixel_range is not None
        self.seen_before = SeenImages()
        """The images that the weights of `start_from` were trained on."""
        self.batch_size, self.device_batch_size = batch_size, device_batch_size
        self.published_min_size, self.num_workers, self.seed = published_min_size, num_workers, seed

    @property
    def at_hand(self) -> bool:
        return self.root is not None and self.root.is_dir()

    @cached_property
    def classes(self) -> list[str]:
        """Without names or data there is one placeholder class, so that a model can be timed."""
        if self._classes:
            return self._classes
        return self.reader.class_names(self.opened_root()) if self.at_hand else ["object"]

    @cached_property
    def training_split(self) -> Split:
        split = self.reader.read_training(self.opened_root(), self.classes)
        if split.truth.difficult.all():
            raise UserError(f"{split.folder}: the training images have no boxes to learn from")
        return split

    @cached_property
    def domains(self) -> dict[str, Split]:
        """The source domain first."""
        return {name: self.read_domain(name) for name in self.domain_names()}

    @property
    def unseen_names(self) -> list[str]:
        """All domains but the source and its test split."""
        return [name for name in self.domain_names()[1:] if name not in self.reader.test_names]

    def domain_names(self) -> list[str]:
        self.opened_root()
        own = self.reader.domain_names()
        if taken := [name for name in self.added if name in ("train", *own)]:
            raise UserError(f"data.domains.{taken[0]}: a split has this name; choose another")
        return [*own, *self.added]

    def read_domain(self, name: str) -> Split:
        if name not in self.added:
            return self.reader.read_domain(self.opened_root(), self.classes, name)
        if not self.added[name].is_dir():
            raise UserError(f"{self.added[name]}: no such folder (data.domains.{name})")
        reader = self.reader if isinstance(self.reader, AnyFormat) else AnyFormat()
        return reader.read_whole(self.added[name], self.classes)

    def opened_root(self) -> Path:
        if self.root is None:
            raise UserError("data.root: not set; name the data's folder with --data.root DIR")
        if not self.at_hand:
            cause = "a file, not a folder; name the folder that holds it"
            if not self.root.exists():
                cause = "no such folder"
            raise UserError(f"{self.root}: {cause} (data.root). {self.reader.advice}".strip())
        self.reader.find_splits(self.root, list(self.added.values()))
        return self.root

    def set_pixel_range(self, pixel_range: PixelRange | None) -> None:
        """Use this range, and do not measure one. None means that the images are 8-bit."""
        self.pipeline.pixel_range, self._has_pixel_range = pixel_range, True

    def setup(self, stage: str) -> None:
        if stage == "fit" and not self._has_pixel_range:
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

    def epoch_loader(self, epoch: int, fabric: lightning.Fabric) -> DataLoader[Any]:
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
            self.pipeline.tile,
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


def _class_list(given: _Names) -> list[str]:
    names = [str(name).strip() for name in ([given] if isinstance(given, str) else given)]
    if not names or not all(names) or len(set(map(normalise, names))) < len(names):
        raise UserError(f"data.classes: {names} must name each class once")
    if any(type(name) not in (str, int) for name in given):
        raise UserError("data.classes: put names such as no, null or 1.5 in quotes")
    return names
