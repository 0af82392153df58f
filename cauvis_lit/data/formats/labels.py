"""What every format gives, and how that becomes a split: gathering boxes and matching classes."""

import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cauvis_lit.data.checks.problems import Problem, errors_among
from cauvis_lit.data.class_names import match_classes
from cauvis_lit.data.formats.parsing import around
from cauvis_lit.data.split import Split, Unusable
from cauvis_lit.errors import UserError
from cauvis_lit.structures import GroundTruth

Box = tuple[str, bool, Sequence[float]]
"""A class's name, whether the box is difficult, and its corners as xyxy."""


class Shape(NamedTuple):
    """What was drawn in a labelling tool, as the box around it."""

    box: Box
    group: object  # Shapes of one object share it, unless it is None.
    is_box: bool


class Entry(NamedTuple):
    """One image, as its labels describe it."""

    image: str
    source: str  # The file that holds its boxes.
    boxes: list[Box]
    stated: tuple[float, float] = (0, 0)  # The width and height in that file, if it has them.
    cased: frozenset[str] = frozenset()  # `case_sensitive` of the classes that the labels declare.


@dataclass(frozen=True)
class Labels:
    """Images with all their boxes, under the data's own class names."""

    images: np.ndarray  # [N] paths, as Python strings.
    sources: np.ndarray  # [N] the same, of their label files.
    sizes: np.ndarray  # [N, 2] as stated, until the images are measured.
    truth: GroundTruth  # In float64. Its labels count in `names`.
    names: list[str]
    problems: list[Problem]
    cased: frozenset[str]

    @classmethod
    def gather(cls, items: Iterable[Entry | Problem]) -> "Labels":
        files: list[tuple[str, str]] = []
        sizes, rows, problems, cased = array("d"), array("d"), [], set[frozenset[str]]()
        names: dict[str, int] = {}
        for item in with_errors(items):
            if isinstance(item, Problem):
                problems.append(item)
                continue
            for name, difficult, corners in item.boxes:
                label = names.setdefault(name, len(names))
                rows.extend((len(files), label, difficult, *corners))
            files.append((item.image, item.source))
            sizes.extend(item.stated)
            cased.add(item.cased)
        table = np.frombuffer(rows).reshape(-1, 7)
        owners, labels, hard = table[:, :3].T.astype(np.int64, order="C")
        truth = GroundTruth(owners, table[:, 3:].copy(), labels, hard.astype(bool))
        images, sources = np.array(files, object).reshape(-1, 2).T
        stated = np.array(sizes).reshape(-1, 2)
        return cls(images, sources, stated, truth, list(names), problems, frozenset().union(*cased))

    @classmethod
    def join(cls, parts: Sequence["Labels"]) -> "Labels":
        truths, names, start = [], list[str](), 0
        for part in parts:
            owners, boxes, labels, difficult = part.truth
            truths.append((owners + start, boxes, labels + len(names), difficult))
            names, start = names + part.names, start + len(part)
        images, sources, sizes = map(
            np.concatenate, zip(*((p.images, p.sources, p.sizes) for p in parts), strict=True)
        )
        truth = GroundTruth(*map(np.concatenate, zip(*truths, strict=True)))
        problems = [problem for part in parts for problem in part.problems]
        return cls(images, sources, sizes, truth, names, problems, parts[0].cased)

    def __len__(self) -> int:
        return len(self.images)

    def take(self, chosen: np.ndarray | Sequence[int]) -> "Labels":
        """The images of a mask, or of distinct indices in their order."""
        indices = np.arange(len(self))[chosen]
        place = np.full(len(self), -1)
        place[indices] = np.arange(len(indices))
        truth = self.truth._replace(images=place[self.truth.images])
        truth = truth.take(truth.images >= 0)
        truth = truth.take(np.argsort(truth.images, kind="stable"))
        images, sources, sizes = self.images[indices], self.sources[indices], self.sizes[indices]
        return replace(self, images=images, sources=sources, sizes=sizes, truth=truth)

    def noting(self, *problems: Problem) -> "Labels":
        return replace(self, problems=[*self.problems, *problems])

    def split(self, classes: Sequence[str], folder: Path | None = None) -> Split:
        """With the boxes of these classes. By default the folder is the images' common one."""
        labels = np.array(match_classes(self.names, classes, self.cased), np.int64)
        others = Counter[str]()
        for index, count in enumerate(np.bincount(self.truth.labels).tolist()):
            if count and labels[index] < 0:
                others[self.names[index]] += count
        truth = self.truth._replace(
            boxes=self.truth.boxes.astype(np.float32), labels=labels[self.truth.labels]
        )
        # Names that are relative to it give a fingerprint that survives a move.
        prefix = f"{folder}/" if folder else os.path.commonprefix(list(self.images))  # noqa: RUF071
        start = prefix.rfind("/") + 1
        files = np.array([image[start:] for image in self.images], str)
        split = Split(
            Path(prefix[:start]),
            files,
            truth.take(truth.labels >= 0),
            others,
            self.problems,
            None if folder else self.sizes,
        )
        if errors := errors_among(self.problems):
            raise Unusable(errors, split)
        return split


def with_errors(items: Iterable[Entry | Problem]) -> Iterator[Entry | Problem]:
    """A `UserError` from the items ends them, and is one more problem."""
    try:
        yield from items
    except UserError as error:
        yield Problem.error(error)


def boxes_of(shapes: Iterable[Shape]) -> list[Box]:
    """Outlines of one class and group are parts of one object. A box in the group stands for it."""
    shapes, boxes = list(shapes), list[Box]()
    boxed = {(shape.box[0], str(shape.group)) for shape in shapes if shape.is_box}
    places: dict[tuple[str, str], int] = {}
    for (name, difficult, corners), group, is_box in shapes:
        if is_box or group is None:
            boxes.append((name, difficult, corners))
        elif (key := (name, str(group))) in places:
            boxes[places[key]] = name, difficult, around([*boxes[places[key]][2], *corners])
        elif key not in boxed:
            places[key] = len(boxes)
            boxes.append((name, difficult, corners))
    return boxes
