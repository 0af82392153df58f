"""Fitting boxes to their images, which are the authority on their own size."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.formats.labels import Labels
from cauvis_lit.data.images import measure_image
from cauvis_lit.errors import UserError

_SLACK = 1.05  # A box that reaches farther than this share of the image was not drawn on it.
_WAY_OUT = (
    "If the boxes are right for the image as it is shown, pass --data.reader.ignore_sizes true"
)


def measure_all(images: list[str], decode: bool = False) -> tuple[np.ndarray, list[Problem]]:
    """Rows of `measure_image`, with zeros for each image that has an error."""
    measures = np.zeros((len(images), 3))

    def measure(index: int) -> Problem | None:
        try:
            measures[index] = measure_image(images[index], decode)
        except UserError as error:
            return Problem.error(error)
        return None

    with ThreadPoolExecutor(4) as pool:  # Threads would only slow the reading of headers.
        errors = (pool.map if decode else map)(measure, range(len(images)))
        return measures, [error for error in errors if error]


def clean(labels: Labels, relative: bool, ignore_sizes: bool, decode: bool = False) -> Labels:
    """Boxes in pixels within the upright image. Images with an error are left out."""
    measures, problems = measure_all(list(labels.images), decode)
    sizes, usable = measures[:, :2], measures[:, 0] > 0
    owners, boxes, _, difficult = labels.truth
    limits = np.tile(sizes[owners], 2)
    if relative:
        boxes = boxes * limits
    else:
        doubts = _compare_sizes(labels, sizes, measures[:, 2] > 0, ignore_sizes)
        problems += doubts.values()
        if (boxes % 1).any() and boxes.max() <= 1.001:
            text = "no box reaches past the first pixel; are they fractions, and not pixels?"
            problems.append(Problem(ERROR, labels.sources[owners[0]], text))
            usable[:] = False
        usable[[index for index, doubt in doubts.items() if doubt.kind == ERROR]] = False
    # Fractions with six digits then give the same box as the pixels that they were made from.
    boxes = boxes.round(2)
    cut = boxes.clip(0, limits) + 0.0  # No negative zero, whose bytes differ.
    past = (abs(cut - boxes) > 0.5).any(1)
    empty = (cut[:, 2:] <= cut[:, :2]).any(1)
    for kind, rows in (
        ("boxes past the image's edge, cut to it", past & ~empty),
        ("boxes without area in the image, ignored", empty),
        ("difficult or crowd boxes, ignored", difficult & ~empty),
    ):
        problems += count_by_file(
            kind, labels.sources, owners[rows & usable[owners]], labels.images
        )
    truth = labels.truth._replace(boxes=cut, difficult=difficult | empty)
    return replace(labels, sizes=sizes, truth=truth).noting(*problems).take(usable)


def count_by_file(
    kind: str,
    files: np.ndarray | dict[int, str],
    owners: np.ndarray,
    images: np.ndarray | None = None,
) -> list[Problem]:
    """A problem for each image that owns such boxes."""
    indices, counts = np.unique(owners, return_counts=True)
    return [
        Problem(kind, files[i], "" if images is None else images[i].rpartition("/")[2], count)
        for i, count in zip(indices.tolist(), counts.tolist(), strict=True)
    ]


def _compare_sizes(
    labels: Labels, sizes: np.ndarray, swapped: np.ndarray, ignore_sizes: bool
) -> dict[int, Problem]:
    """A stated size is never used, but it may show that the boxes were drawn on another image."""
    stated, reach = labels.sizes, np.zeros_like(sizes)
    np.maximum.at(reach, labels.truth.images, labels.truth.boxes[:, 2:])
    wrong = (stated > 0).all(1) & (sizes > 0).all(1) & (stated != sizes).any(1)
    fits_image, fits_stated = ((reach <= _SLACK * size).all(1) for size in (sizes, stated))
    # Label Studio states the size before EXIF rotation for boxes that were drawn after it, and old
    # labelImg for boxes that were drawn before it. Only the split's boxes can tell them apart.
    sideways = wrong & swapped & (stated == sizes[:, ::-1]).all(1) & reach.any(1)
    upright = (sideways & ~fits_stated).any() and fits_image[sideways].all()
    problems = {}
    for index in np.flatnonzero(wrong).tolist():
        name = labels.images[index].rpartition("/")[2]
        text = "{} is {:g}×{:g}, not the stated {:g}×{:g}".format(
            name, *sizes[index], *stated[index]
        )
        kind = "wrong stated sizes, ignored"
        if not ignore_sizes and sideways[index] and not upright:
            kind = ERROR
            text += f", so its boxes may have been drawn without its EXIF rotation. {_WAY_OUT}"
        elif not ignore_sizes and fits_stated[index] and not fits_image[index]:
            kind = ERROR
            text += f", which alone holds its boxes: was it resized or turned? {_WAY_OUT}"
        problems[index] = Problem(kind, labels.sources[index], text)
    return problems
