"""What the report's tables show of a confusion matrix, which may have a thousand classes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cauvis_lit.evaluation.analysis import Analysis, share
from cauvis_lit.structures import BACKGROUND

_MISTAKES = 5


class Matrix(NamedTuple):
    """Rows are true classes, and columns found ones: the names, all others, and the background."""

    names: list[str]
    others: int  # The classes that share a row and a column; without any, there are none.
    counts: np.ndarray
    shares: np.ndarray  # Of its row.
    mistakes: list[tuple[str, str, int]]  # The most frequent of all classes: true, found, count.


def main_labels(analyses: Iterable[Analysis], limit: int) -> list[int]:
    """The labels with the most boxes in all domains, or else detections, in their own order."""
    boxes, detections = Counter[int](), Counter[int]()
    for analysis in analyses:
        for (true, found), count in analysis.confusion.items():
            boxes[true] += count
            detections[found] += count
    labels = sorted({*boxes, *detections} - {BACKGROUND})
    return sorted(sorted(labels, key=lambda label: (-boxes[label], -detections[label]))[:limit])


def confusion_matrix(analysis: Analysis, classes: Sequence[str], labels: Sequence[int]) -> Matrix:
    """With a row and a column for each of these labels."""
    others = {label for cell in analysis.confusion for label in cell} - {BACKGROUND, *labels}
    size = len(labels) + bool(others) + 1
    places = {label: place for place, label in enumerate(labels)} | {BACKGROUND: size - 1}
    counts = np.zeros((size, size), int)
    for (true, found), count in analysis.confusion.items():
        counts[places.get(true, size - 2), places.get(found, size - 2)] += count
    mistakes = [
        (classes[true], classes[found], count)
        for (true, found), count in analysis.confusion.most_common()
        if true != found and BACKGROUND not in (true, found)
    ]
    shares = np.nan_to_num(share(counts, counts.sum(1, keepdims=True)))
    names = [classes[label] for label in labels]
    return Matrix(names, len(others), counts, shares, mistakes[:_MISTAKES])


def class_rates(analysis: Analysis, classes: int) -> np.ndarray:
    """Each class's precision and recall [K, 2] at the threshold; NaN without a denominator."""
    right, totals = np.zeros((classes, 1)), np.zeros((classes + 1, 2))  # The last is BACKGROUND's.
    for (true, found), count in analysis.confusion.items():
        totals[found, 0] += count
        totals[true, 1] += count
        if true == found:
            right[true] = count
    return share(right, totals[:classes])
