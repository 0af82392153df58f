"""Fits boxes to their images. An image's own size counts, and never the one its labels state."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.formats.labels import Labels
from cauvis_lit.data.formats.paths import basename
from cauvis_lit.data.images import measure_image
from cauvis_lit.errors import UserError

_SLACK = 1.05  # A box that reaches past this multiple of an image's size was not drawn on it.
_ADVICE = "If the boxes are right for the image as shown, pass --data.reader.ignore_sizes true"


def measure_all(images: Sequence[str], decode: bool = False) -> tuple[np.ndarray, list[Problem]]:
    """The results of `measure_image` as [N, 3], with zeros for each image that has an error."""
    measures = np.zeros((len(images), 3))

    def measure(index: int) -> Problem | None:
        try:
            measures[index] = measure_image(images[index], decode)
        except UserError as error:
            return Problem.error(error)
        return None

    with ThreadPoolExecutor(4) as pool:  # Threads speed up decoding, but slow reading headers.
        errors = (pool.map if decode else map)(measure, range(len(images)))
        return measures, [error for error in errors if error]


def clean(labels: Labels, relative: bool, ignore_sizes: bool, decode: bool = False) -> Labels:
    """Gives boxes in pixels within the upright image, and drops images that have an error."""
    measures, problems = measure_all(list(labels.images), decode)
    sizes, usable = measures[:, :2], measures[:, 0] > 0
    owners, boxes, _, difficult = labels.truth
    limits = np.tile(sizes[owners], 2)
    if relative:
        boxes = boxes * limits
    else:
        for index, problem in _wrong_sizes(labels, sizes, measures[:, 2] > 0, ignore_sizes).items():
            problems.append(problem)
            usable[index] = problem.kind != ERROR
        if (boxes % 1).any() and boxes.max() <= 1.001:
            text = "no box reaches past the first pixel; are they fractions, and not pixels?"
            problems.append(Problem(ERROR, labels.sources[owners[0]], text))
            usable[:] = False
    # After rounding, fractions with six digits give the same box as the pixels they were made from.
    boxes = boxes.round(2)
    clipped = boxes.clip(0, limits) + 0.0  # This removes negative zeros, whose bytes differ.
    past = (abs(clipped - boxes) > 0.5).any(1)
    empty = (clipped[:, 2:] <= clipped[:, :2]).any(1)
    for kind, rows in (
        ("boxes past the image's edge, cut to it", past & ~empty),
        ("boxes without area in the image, ignored", empty),
        ("difficult or crowd boxes, ignored", difficult & ~empty),
    ):
        for i, count in Counter(owners[rows & usable[owners]].tolist()).items():
            problems.append(Problem(kind, labels.sources[i], basename(labels.images[i]), count))
    truth = labels.truth._replace(boxes=clipped, difficult=difficult | empty)
    return replace(labels, sizes=sizes, truth=truth).with_problems(*problems).take(usable)


def _wrong_sizes(
    labels: Labels, sizes: np.ndarray, rotated: np.ndarray, ignore_sizes: bool
) -> dict[int, Problem]:
    """A wrong stated size is an error if it shows that the boxes were drawn on another image."""
    stated, reach = labels.sizes, np.zeros_like(sizes)
    np.maximum.at(reach, labels.truth.images, labels.truth.boxes[:, 2:])
    wrong = (stated > 0).all(1) & (sizes > 0).all(1) & (stated != sizes).any(1)
    fits_image, fits_stated = ((reach <= _SLACK * size).all(1) for size in (sizes, stated))
    # Label Studio states the size before EXIF rotation for boxes that were drawn after it, and old
    # labelImg for boxes that were drawn before it. Only the split's boxes can tell them apart.
    sideways = wrong & rotated & (stated == sizes[:, ::-1]).all(1) & reach.any(1)
    drawn_upright = (sideways & ~fits_stated).any() and fits_image[sideways].all()
    problems = {}
    for i in np.flatnonzero(wrong).tolist():
        kind, name = ERROR, basename(labels.images[i])
        text = "{} is {:g}×{:g}, not the stated {:g}×{:g}".format(name, *sizes[i], *stated[i])
        if not ignore_sizes and sideways[i] and not drawn_upright:
            text += f", so its boxes may have been drawn without its EXIF rotation. {_ADVICE}"
        elif not ignore_sizes and fits_stated[i] and not fits_image[i]:
            text += f", and its boxes fit only that size: was it resized or rotated? {_ADVICE}"
        else:
            kind = "wrong stated sizes, ignored"
        problems[i] = Problem(kind, labels.sources[i], text)
    return problems
