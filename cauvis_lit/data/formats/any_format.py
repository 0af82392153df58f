"""The reader that finds the format, the splits and the classes by itself."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from cauvis_lit.data.checks.holdout import SeenImages, file_ids, hold_out
from cauvis_lit.data.checks.problems import Problem, errors_among
from cauvis_lit.data.class_names import distinct_classes, require_a_class
from cauvis_lit.data.formats.exports import Export, read_export
from cauvis_lit.data.formats.labels import Labels
from cauvis_lit.data.formats.tree import REST, UNLISTED, parent, role_of
from cauvis_lit.data.split import Reader, Split, Unusable
from cauvis_lit.errors import UserError


class NoTraining(UserError):
    """The data can be scored, but not trained on."""


class AnyFormat(Reader):
    """A VOC, COCO, YOLO, CVAT or LabelMe export. Its `val` split is the source domain.

    Args:
        train_split: The name of the training split, if that is not plain from the names.
        val_split: The same for the split that chooses `best.ckpt`.
        val_share: Without such a split, this share of the training images is held out.
        seed: Chooses those images. It is apart from the run's seed, so that runs compare.
        format: Which labels to read, where a folder has them in several formats.
        ignore_sizes: Take the boxes as written, whatever image size the labels state.
        skip_broken: Leave out and count the images that have an error, and do not stop.
        divided: Has no effect here. Some checkpoints record their split in it.
    """

    advice = "It should hold a VOC, COCO, YOLO, CVAT or LabelMe export."

    def __init__(
        self,
        train_split: str | None = None,
        val_split: str | None = None,
        val_share: float = 0.2,
        seed: int = 0,
        format: Literal["coco", "voc", "yolo", "cvat", "labelme"] | None = None,
        ignore_sizes: bool = False,
        skip_broken: bool = False,
        divided: str | None = None,
    ) -> None:
        if not 0 < val_share < 1:
            raise UserError(f"data.reader.val_share: {val_share} is not between 0 and 1")
        self.chosen = {"train": train_split, "val": val_split}
        self.val_share, self.seed = val_share, seed
        self.options = format, ignore_sizes, skip_broken
        self.seen = SeenImages()
        """What the run's first weights have seen. A new split holds out other images."""
        self.was_trained_on: Callable[[Sequence[str]], np.ndarray] | None = None
        """If set, it gives a mask of a checkpoint's training images, and no new split is made."""
        self.file_ids = self.seen.file_ids
        """Of the training images, once they have been split from val."""
        self._root: Path | None = None
        self._train: Labels | None = None
        self._val: Labels | None = None
        self._others: dict[str, Labels] = {}
        self._problems: list[Problem] = []

    def find_splits(self, root: Path, skipped: Collection[Path] = ()) -> None:
        if root != self._root:
            self._assign(root, read_export(root, skipped, *self.options))
            self._root = root
            vars(self).pop("_source", None)

    def class_names(self, root: Path) -> list[str]:
        """Those with a box, sorted, so that they depend on neither the format nor the ids."""
        self.find_splits(root)
        if not (names := _names(self._all())):
            errors = errors_among(problem for part in self._all() for problem in part.problems)
            raise Unusable(errors) if errors else UserError(f"{root}: its labels hold no boxes")
        return names

    def domain_names(self) -> list[str]:
        return ([] if self._source[1] is None else ["val"]) + list(self._others)

    def read_training(self, root: Path, classes: Sequence[str]) -> Split:
        self.find_splits(root)
        if (train := self._source[0]) is None:
            raise NoTraining(
                f"{root}: none of its splits ({', '.join(self.domain_names())}) is named train. "
                "Choose one with --data.reader.train_split NAME, or pass its folder as --data.root."
            )
        return self._split(root, train, classes)

    def read_domain(self, root: Path, classes: Sequence[str], name: str) -> Split:
        self.find_splits(root)
        val = self._source[1] if name == "val" else None
        return self._split(root, self._others[name] if val is None else val, classes)

    def read_whole(self, folder: Path, classes: Sequence[str]) -> Split:
        """All the labelled splits of another export as one."""
        splits, problems = read_export(folder, (), *self.options)
        if REST in splits and len(splits) > 1:
            problems += (Problem(UNLISTED, file) for file in splits.pop(REST).sources)
        bare = [name for name, labels in splits.items() if not len(labels.truth.labels)]
        for name in bare if len(bare) < len(splits) else ():
            problems.append(Problem.remark(folder, f"its split {name} has no boxes; skipped"))
            splits[name] = splits[name].take(np.arange(0))  # Its errors still count.
        labels = Labels.join(list(splits.values()))
        first = np.sort(np.unique(labels.images, return_index=True)[1])
        split = labels.take(first).noting(*problems).split(classes)
        require_a_class(folder, _names([labels]), classes)
        return split

    def _all(self) -> list[Labels]:
        return [x for x in (self._train, self._val, *self._others.values()) if x is not None]

    def _split(self, root: Path, labels: Labels, classes: Sequence[str]) -> Split:
        split = labels.noting(*self._problems).split(classes)
        require_a_class(root, _names(self._all()), classes)
        return split

    def _assign(self, root: Path, export: Export) -> None:
        """Give each split its part."""
        listed = [name for name in export.splits if name != REST] or [REST]
        shared = len(parent(os.path.commonprefix(listed)))  # noqa: RUF071
        splits = {name[shared:] or "all": export.splits[name] for name in listed}
        self._problems, names = list(export.problems), list(splits)

        def remark(text: str) -> None:
            self._problems.append(Problem.remark(root, text))

        train = val = both = None
        if len(export.splits) == 1:
            train = splits.popitem()[1]
        else:
            for role, name in self.chosen.items():
                if name and name not in splits:
                    remark(f"data.reader.{role}_split: {name} is absent; it has {', '.join(names)}")
            train, val, both = (self._pop(root, splits, r) for r in ("train", "val", "trainval"))
            train = export.splits.get(REST) if train is None else train
        if both is not None and train is not None and val is not None:
            remark("trainval is ignored beside train and val")
        elif both is not None:
            rest = _without(both, [part for part in (train, val) if part is not None])
            train, val = (rest, val) if train is None else (train, rest if len(rest) else None)
        if train and val and not _without(val, [train]):
            remark("the val split is ignored, as all its images are training images")
            val = None

        others, known = {}, [part for part in (train, val) if part is not None]
        tests = []
        for name, labels in splits.items():
            repeats = len(labels) - len(_without(labels, known))
            if role_of(name) == "test" and not 0 < repeats == len(labels):
                tests.append(name)
                if repeats:
                    remark(f"{repeats:,} images of the split {name} are in train or val too")
            elif repeats or (known and role_of(name) == "train"):
                why = "overlaps train or val" if repeats else "is for training"
                remark(f"the split {name} is not used: it {why}")
                continue
            others[name] = labels
        if len(tests) == 1:
            others = {"test" if name in tests else name: part for name, part in others.items()}
        self.test_names = ["test"] if len(tests) == 1 else tests

        self._train, self._val, self._others = train, val, others

    def _pop(self, root: Path, splits: dict[str, Labels], role: str) -> Labels | None:
        if (chosen := self.chosen.get(role)) in splits:
            return splits.pop(str(chosen))
        names = [n for n in splits if role_of(n) == role and n not in self.chosen.values()]
        names = [name for name in names if name.isalpha()] or names  # val before night_val
        if names[1:] and role != "trainval":
            raise UserError(
                f"{root}: the {role} split could be {' or '.join(names[:6])}. Choose with "
                f"--data.reader.{role}_split NAME, or pass one export's folder as --data.root and "
                "the others as --data.domains.NAME DIR."
            )
        return splits.pop(names[0]) if names else None

    @cached_property
    def _source(self) -> tuple[Labels | None, Labels | None]:
        """Train and val. Without a val split, it is held out of train."""
        train = self._train
        if train is None or self._val is not None:
            return train, self._val
        which = f"its {'training' if self._others else 'only'} split"
        if self.was_trained_on:
            held = ~self.was_trained_on(list(train.images))
            if held.all() or not held.any():
                if not self._others:
                    self._problems.append(Problem.remark(self._root, f"{which} is scored whole"))
                return train, None if self._others else train
            how = "as the checkpoint's was"
        elif len(train) > 1:
            held, how = (
                hold_out(train, self.val_share, self.seed, self.seen),
                f"by seed {self.seed}",
            )
        elif errors := errors_among(train.problems):
            raise Unusable(errors)
        else:
            raise UserError(f"{self._root}: {len(train)} image is too few to train and validate on")
        counts = f"{(~held).sum():,} images to train on, and {held.sum():,} held out as val"
        self._problems.append(Problem.remark(self._root, f"{which} is divided {how}: {counts}"))
        self.file_ids = file_ids(train.images[~held])
        return train.take(~held), train.take(held)


def _without(labels: Labels, others: Iterable[Labels]) -> Labels:
    taken = {image for other in others for image in other.images}
    return labels.take(np.array([image not in taken for image in labels.images], bool))


def _names(parts: Sequence[Labels]) -> list[str]:
    cased = {name for part in parts for name in part.cased}
    return distinct_classes((name for part in parts for name in part.names), cased)
