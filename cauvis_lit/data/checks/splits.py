"""Looking for problems in splits, whichever reader gave them."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from cauvis_lit.data.checks.cleaning import count_by_file, measure_all
from cauvis_lit.data.checks.duplicates import NEAR, nearest, perceptual_hashes
from cauvis_lit.data.checks.holdout import SeenImages
from cauvis_lit.data.checks.problems import Problem, by_kind
from cauvis_lit.data.images import read_image
from cauvis_lit.data.module import DetectionData
from cauvis_lit.data.split import Split
from cauvis_lit.errors import UserError

TRAIN = "train"
SHARED = "scored images that are also training images, or near-duplicates of them"
_DECODED = 1000  # Of each split. The rest are judged by their two ends.


def remarks(
    data: DetectionData, training: bool, trained_on: SeenImages | None = None, overlaps: bool = True
) -> list[str]:
    """The quick part of `check`, as lines to print. Errors in the data are raised.

    `trained_on` is what a checkpoint has seen, in which to look for the scored images too.
    Without `overlaps` they are not looked for at all, and no image is read.
    """
    splits, name = dict(data.domains), training_name(data.domains)
    if training:
        splits = {name: data.training_split} | splits
    problems = quick_problems(splits, data.classes, training, overlaps)
    if trained_on and overlaps:
        reported = {problem.file for problem in problems if problem.kind == SHARED}
        problems += (
            Problem(
                SHARED,
                image,
                f"the checkpoint was trained on this image of {domain}, or a like one",
            )
            for domain, image, _ in _near_duplicates(data.domains, trained_on.trained)
            if image not in reported
        )
        if not trained_on.complete:
            text = "it does not record all its training images, so scored images may be among them"
            problems.append(Problem.remark("the checkpoint", text))
    return summary(problems)


def training_name(domains: Iterable[str]) -> str:
    return "training" if TRAIN in domains else TRAIN


def summary(problems: Iterable[Problem]) -> list[str]:
    """A line for each remark, and for each kind of other problem."""
    lines = []
    for kind, some in by_kind(problems).items():
        if total := sum(problem.number for problem in some):
            lines.append(f"{kind}: {total:,} ({'first ' if some[1:] else ''}in {some[0]})")
        else:
            lines += map(str, some)
    return lines


def quick_problems(
    splits: Mapping[str, Split], classes: list[str], training: bool, overlaps: bool = True
) -> list[Problem]:
    """With `training`, the first split is the one that is trained on."""
    problems = [problem for split in splits.values() for problem in split.problems]
    for name, split in splits.items():
        problems += (Problem.remark(name, text) for text in _about(split))
        if split.sizes is None:  # Its boxes are as written.
            boxes = split.truth.boxes.clip(min=0)
            empty = split.truth.images[(boxes[:, 2:] <= boxes[:, :2]).any(1)]
            files = {index: str(split.path(index)) for index in empty.tolist()}
            problems += count_by_file("boxes without area, not trained on", files, empty)
    if training:
        name, split = next(iter(splits.items()))
        taught = set(split.truth.labels[~split.truth.difficult].tolist())
        if untaught := [kind for label, kind in enumerate(classes) if label not in taught]:
            text = f"there is no box to learn these classes from: {', '.join(untaught)}"
            problems.append(Problem.remark(name, text))
    if training and overlaps:
        trained, scored = split.paths(), dict(list(splits.items())[1:])
        problems += (
            Problem(SHARED, image, f"this image of {domain} looks like {trained[index]}")
            for domain, image, index in _near_duplicates(scored, perceptual_hashes(trained))
        )
    return problems


def slow_problems(split: Split) -> list[Problem]:
    """What only the images themselves show, and what is not worth a wait before each run."""
    paths, (owners, boxes, labels, _) = np.array(split.paths(), object), split.truth
    problems, sizes = list[Problem](), split.sizes
    if sizes is None:
        measures, problems = measure_all(list(paths))
        sizes = measures[:, :2]
        limits = np.tile(sizes[owners], 2)
        # One pixel is no fault: VOC counts from 1, and the benchmark's reader subtracts it.
        past = ((boxes < -1) | (boxes > limits + 1)).any(1) & limits.all(1)
        problems += count_by_file("boxes past the image's edge", paths, owners[past])
    rows = np.column_stack([owners, labels, boxes])
    rows = rows[np.lexsort(rows.T)]
    again = rows[1:][(rows[1:] == rows[:-1]).all(1), 0].astype(int)
    problems += count_by_file("boxes that repeat another, kept", paths, again)
    whole = np.flatnonzero(sizes.all(1))
    for index in whole[:: max(1, -(-len(whole) // _DECODED))]:
        try:
            read_image(Path(paths[index]))
        except UserError as error:
            problems.append(Problem.error(error))
    return problems


def _about(split: Split) -> Iterator[str]:
    if others := split.other_classes:
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in others.most_common(10))
        yield f"{others.total():,} boxes of other classes are left out: {kinds}"
    if repeats := len(split) - len(np.unique(split.files)):
        yield f"{repeats:,} images are listed again, and count each time"
    if not len(split.truth.labels):
        yield "there are no boxes, so it has no figures and is in no mean"


def _near_duplicates(
    splits: Mapping[str, Split], known: np.ndarray
) -> Iterator[tuple[str, str, int]]:
    """The split and path of each image that is near a known hash, and that hash's index."""
    images = [(name, path) for name, split in splits.items() for path in split.paths()]
    if len(known):
        indices, similarity = nearest(perceptual_hashes([path for _, path in images]), known)
        yield from ((*images[i], indices[i]) for i in np.flatnonzero(similarity >= NEAR))
