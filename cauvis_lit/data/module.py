"""The LightningDataModule."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader, Dataset

from cauvis_lit.data.class_names import normalise
from cauvis_lit.data.formats.any_format import AnyFormat
from cauvis_lit.data.loaders import ImageBatches, TrainingSteps, default_workers, make_loader
from cauvis_lit.data.mirroring import choose_flip_probability
from cauvis_lit.data.sampler import EpochPlan, Share, deal_batches, run_length, share_of
from cauvis_lit.data.split import Reader, Split
from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.errors import UserError, require_fraction, require_not_negative, require_positive

_Runner = lightning.Trainer | lightning.Fabric
# With fewer types, the parser would put the whole list in the place of an item such as 1.5.
_Names = list[str | int | float | bool | None] | str


class DetectionData(lightning.LightningDataModule):
    """One training split, and a validation split for each domain.

    A training batch, as Lightning counts them, is one optimiser step. The Trainer must leave the
    samplers alone and ask for a new training loader each epoch; see `build_trainer`.

    Args:
        root: The data's folder.
        reader: The data's format.
        classes: The class names, in the order of the model's outputs. By default, the data's.
        image_size: Images are stretched to a square of this side, unless `longest_side` is set.
        batch_size: The images of one optimiser step, over all devices.
        device_batch_size: The most images in one forward pass. By default, as many as fit a GPU's
            free memory, and 1 on a CPU; each image then trains as it would alone.
        flip_probability: How often a training image is mirrored. By default 0.5, or 0 if the name
            of a class tells left from right.
        published_min_size: `ap50_published` ignores boxes with a side under this many pixels.
        num_workers: Loader processes for each device. By default, what suits the machine.
        seed: Fixes the order of the images and their augmentation.
        longest_side: If set, images keep their aspect and batches are padded. The shorter side
            becomes `image_size`, or less where the longer one would exceed this.
        multi_scale: DETR's augmentation. Half of the training images are cropped, and with
            `longest_side` the shorter side is drawn from 0.6 to 1 times `image_size`.
        domains: Further domains to score: each one's name and the folder of its export.
        photometric: How often a training image gets other light, contrast, blur and noise.
        mosaic: How often a training image gives way to four windows onto others, around boxes
            that favour rare classes.
        pixel_range: The values that become black and white in images that are not 8-bit. By
            default, `fit` finds them in the training images, and the checkpoint keeps them.
    """

    trainer: lightning.Trainer
    scoring_due = False
    """Whether the run resumes between an epoch's last step and its validation. The loader then
    gives one step without images, which takes Lightning to the end of that epoch."""
    max_epochs: int | None = None
    max_steps = -1
    """The run's limits, for a runner that lacks them: Fabric has neither, and `fit`'s Trainer has
    no `max_steps`."""

    def __init__(
        self,
        root: str | None,
        reader: Reader,
        classes: _Names | None = None,
        image_size: int = 640,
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
    ) -> None:
        super().__init__()
        require_positive("data", image_size=image_size, batch_size=batch_size)
        self.automatic_passes = device_batch_size is None
        device_batch_size = 1 if device_batch_size is None else device_batch_size
        require_positive("data", device_batch_size=device_batch_size)
        require_not_negative("data", published_min_size=published_min_size)
        require_not_negative("data", num_workers=num_workers or 0)
        require_fraction("data", flip_probability=flip_probability or 0, photometric=photometric)
        require_fraction("data", mosaic=mosaic)
        if longest_side is not None and longest_side < image_size:
            raise UserError(f"data.longest_side: {longest_side} is under image_size, {image_size}")
        if pixel_range and not 0 < pixel_range[1] - pixel_range[0] < math.inf:
            raise UserError(f"data.pixel_range: {list(pixel_range)} is not [lowest, highest]")
        self._classes = None if classes is None else _class_list(classes)
        self.root, self.reader = Path(root).expanduser() if root else None, reader
        self.added = {name: Path(folder).expanduser() for name, folder in (domains or {}).items()}
        self.image_size, self.mosaic = image_size, mosaic
        self.flip_probability = flip_probability  # The pipeline gets it once the classes are known.
        self.pipeline = Pipeline(image_size, 0.0, longest_side, multi_scale, photometric)
        self.pipeline.pixel_range = pixel_range
        self.batch_size, self.device_batch_size = batch_size, device_batch_size
        self.published_min_size, self.num_workers, self.seed = published_min_size, num_workers, seed

    @property
    def at_hand(self) -> bool:
        return self.root is not None and self.root.is_dir()

    @cached_property
    def classes(self) -> list[str]:
        """Where neither they nor the data are given, one stands in, so a model can be timed."""
        if self._classes:
            return self._classes
        return self.reader.class_names(self.opened_root()) if self.at_hand else ["object"]

    @cached_property
    def training_split(self) -> Split:
        split = self.reader.read_training(self.opened_root(), self.classes)
        if split.truth.difficult.all():
            raise UserError(f"{split.folder}: the training images have no boxes to learn from")
        self.pipeline.flip.p = choose_flip_probability(self.flip_probability, self.classes)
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

    @property
    def steps_over_all_images(self) -> int:
        return math.ceil(len(self.training_split) / self.batch_size)

    def steps_per_epoch(self, runner: _Runner) -> int:
        steps, limit = self.steps_over_all_images, getattr(runner, "limit_train_batches", None)
        return min(steps, limit) if isinstance(limit, int) else steps

    def total_steps(self, runner: _Runner) -> int:
        """The optimiser steps of the whole run, or 0 if it has no limit."""
        epochs = getattr(runner, "max_epochs", self.max_epochs) or 0
        steps = max(self.max_steps, getattr(runner, "max_steps", -1))
        return run_length(epochs, steps, self.steps_per_epoch(runner))

    def pass_size(self, runner: _Runner) -> int:
        """The images of this rank's first forward pass in a whole step."""
        share = share_of(self.batch_size, runner.global_rank, runner.world_size)
        return max(1, min(self.device_batch_size, share.stop - share.start))

    def check_validation_limit(self, trainer: lightning.Trainer) -> None:
        """Lightning would refuse this only when it gets there, perhaps after all the training."""
        limit, ranks = trainer.limit_val_batches, trainer.num_devices * trainer.num_nodes
        for name, split in self.domains.items():
            if 0 < limit * len(deal_batches(len(split), self.device_batch_size, 0, ranks)) < 1:
                raise UserError(f"trainer.limit_val_batches: {limit} of {name} is not one batch")

    def epoch_loader(
        self, epoch: int, runner: _Runner, steps: range | None = None
    ) -> DataLoader[Any]:
        """This rank's share of an epoch's optimiser steps: of all, or of the given ones."""
        plan = EpochPlan(
            len(self.training_split),
            self.seed,
            epoch,
            range(self.steps_over_all_images) if steps is None else steps,
            self.batch_size,
            self.device_batch_size,
            runner.global_rank,
            runner.world_size,
            apart=self.automatic_passes,
        )
        return self.loader(self._steps(runner), plan, runner)

    def train_dataloader(self) -> DataLoader[Any]:
        """The steps that remain of the epoch, so that a resumed run goes on where it stopped."""
        trainer = self.trainer
        steps, epoch = self.steps_per_epoch(trainer), trainer.current_epoch
        if self.scoring_due:
            return self.loader(self._steps(trainer), [Share([], epoch, idle=True)], trainer)
        return self.epoch_loader(epoch, trainer, range(trainer.global_step - epoch * steps, steps))

    def val_dataloader(self) -> list[DataLoader[Any]]:
        """A loader for each domain; during training, for the source domain alone."""
        splits, trainer = list(self.domains.values()), self.trainer
        return [
            self.loader(
                ImageBatches(split.path, self.pipeline),
                deal_batches(
                    len(split), self.device_batch_size, trainer.global_rank, trainer.world_size
                ),
                trainer,
            )
            for split in (splits[:1] if trainer.state.fn == TrainerFn.FITTING else splits)
        ]

    def loader(
        self, dataset: Dataset[Any], plan: Sequence[Any], runner: _Runner
    ) -> DataLoader[Any]:
        device, workers = runner.strategy.root_device, self.num_workers
        if workers is None:
            ranks_on_node = len(getattr(runner.strategy, "parallel_devices", [device]))
            workers = default_workers(device, ranks_on_node) if len(plan) > 1 else 0
        return make_loader(dataset, plan, workers, device)

    def _steps(self, runner: _Runner) -> TrainingSteps:
        steps = TrainingSteps(self.training_split, self.pipeline, self.seed, self.mosaic)
        steps.total_steps = self.total_steps(runner)
        return steps


def _class_list(given: _Names) -> list[str]:
    names = [str(name).strip() for name in ([given] if isinstance(given, str) else given)]
    if not names or not all(names) or len(set(map(normalise, names))) < len(names):
        raise UserError(f"data.classes: {names} must name each class once")
    if any(type(name) not in (str, int) for name in given):
        raise UserError("data.classes: put names such as no, null or 1.5 in quotes")
    return names
