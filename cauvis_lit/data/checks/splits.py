"""Looks for problems in splits, whichever reader they came from."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from cauvis_lit.data.base import BaseDetectionData
from cauvis_lit.data.checks.cleaning import measure_all
from cauvis_lit.data.checks.duplicates import NEAR, nearest, perceptual_hashes
from cauvis_lit.data.checks.holdout import SeenImages
from cauvis_lit.data.checks.problems import Problem, by_kind
from cauvis_lit.data.images import read_image
from cauvis_lit.data.split import Split
from cauvis_lit.errors import UserError

SHARED = "scored images that are also training images, or near-duplicates of them"
_MAX_DECODED = 1000  # In each split. The other images are judged by their first and last bytes.


def remarks(
    data: BaseDetectionData,
    training: bool,
    trained_on: SeenImages | None = None,
    overlaps: bool = True,
) -> list[str]:
    """The quick part of `check`, as lines to print. Errors in the data are raised.

    With `overlaps`, scored images are compared with the training images, and with those that a
    checkpoint was `trained_on`. Without it, no image is read.
    """
    scored = data.domains
    train = data.training_split if training else None
    problems = list(quick_problems(train, scored, data.classes, overlaps))
    if trained_on and overlaps:
        reported = {problem.file for problem in problems if problem.kind == SHARED}
        for domain, image, _ in _near_duplicates(scored, trained_on.trained):
            text = f"the checkpoint was trained on this image of {domain}, or on a similar one"
            problems += [] if image in reported else [Problem(SHARED, image, text)]
        if not trained_on.complete:
            text = "it does not record all its training images, so scored images may be among them"
            problems.append(Problem.remark("the checkpoint", text))
    lines = []
    for kind, group in by_kind(problems).items():
        if total := sum(problem.number for problem in group):
            lines.append(f"{kind}: {total:,} ({'first ' if group[1:] else ''}in {group[0]})")
        else:
            lines += map(str, group)
    return lines


def training_name(domains: Iterable[str]) -> str:
    return "training" if "train" in domains else "train"


def quick_problems(
    train: Split | None, scored: Mapping[str, Split], classes: list[str], overlaps: bool = True
) -> Iterator[Problem]:
    """The problems that are worth finding before every run."""
    splits = ({} if train is None else {training_name(scored): train}) | dict(scored)
    yield from (problem for split in splits.values() for problem in split.problems)
    for name, split in splits.items():
        if others := split.other_classes:
            kinds = ", ".join(f"{kind} ({count:,})" for kind, count in others.most_common(10))
            text = f"{others.total():,} boxes of other classes are left out: {kinds}"
            yield Problem.remark(name, text)
        if repeats := len(split) - len(np.unique(split.files)):
            yield Problem.remark(name, f"{repeats:,} images are listed again, and count each time")
        if not len(split.truth.labels):
            yield Problem.remark(name, "there are no boxes, so it has no metrics and is in no mean")
        if split.sizes is None:  # Its boxes were not cleaned.
            boxes = split.truth.boxes.clip(min=0)
            empty = split.truth.images[(boxes[:, 2:] <= boxes[:, :2]).any(1)]
            yield from _by_image("boxes without area, not trained on", split, empty)
    if train is None:
        return
    present = set(train.truth.labels[~train.truth.difficult].tolist())
    if absent := ", ".join(name for label, name in enumerate(classes) if label not in present):
        text = f"there is no box to learn these classes from: {absent}"
        yield Problem.remark(training_name(scored), text)
    if overlaps:
        for domain, image, index in _near_duplicates(scored, perceptual_hashes(train.paths())):
            yield Problem(SHARED, image, f"this image of {domain} looks like {train.path(index)}")


def slow_problems(split: Split) -> Iterator[Problem]:
    """The problems that only `check` looks for."""
    paths, (owners, boxes, labels, _), sizes = split.paths(), split.truth, split.sizes
    if sizes is None:
        measures, errors = measure_all(paths)
        yield from errors
        sizes = measures[:, :2]
        limits = np.tile(sizes[owners], 2)
        # One pixel is allowed, because VOC counts from 1 and Single-DGOD's reader subtracts it.
        past = ((boxes < -1) | (boxes > limits + 1)).any(1) & limits.all(1)
        yield from _by_image("boxes past the image's edge", split, owners[past])
    rows = np.column_stack([owners, labels, boxes])
    rows = rows[np.lexsort(rows.T)]
    repeated = np.sort(rows[1:][(rows[1:] == rows[:-1]).all(1), 0].astype(int))
    yield from _by_image("boxes that repeat another, kept", split, repeated)
    readable = np.flatnonzero(sizes.all(1))
    for index in readable[:: max(1, -(-len(readable) // _MAX_DECODED))]:
        try:
            read_image(Path(paths[index]))
        except UserError as error:
            yield Problem.error(error)


def _by_image(kind: str, split: Split, owners: np.ndarray) -> Iterator[Problem]:
    for index, count in Counter(owners.tolist()).items():
        yield Problem(kind, str(split.path(index)), number=count)


def _near_duplicates(
    splits: Mapping[str, Split], known: np.ndarray
) -> Iterator[tuple[str, str, int]]:
    """The split and path of each image that is near a known hash, and that hash's index."""
    images = [(name, path) for name, split in splits.items() for path in split.paths()]
    if len(known):
        indices, similarity = nearest(perceptual_hashes([path for _, path in images]), known)
        yield from ((*images[i], indices[i]) for i in np.flatnonzero(similarity >= NEAR))
