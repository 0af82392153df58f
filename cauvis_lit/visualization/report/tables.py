"""The report's confusion matrix and per-class rates, for any number of classes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cauvis_lit.evaluation.analysis import Analysis, ratio
from cauvis_lit.structures import BACKGROUND

_MAX_MISTAKES = 5


class Matrix(NamedTuple):
    """Rows are actual and columns predicted classes: `names`, then all others, then background."""

    names: list[str]
    others: int  # How many classes share one row and column. With 0, those are absent.
    counts: np.ndarray
    fractions: np.ndarray  # Each count divided by the sum of its row.
    mistakes: list[tuple[str, str, int]]  # The most frequent ones: actual, predicted and count.


def main_labels(analyses: Iterable[Analysis], limit: int) -> list[int]:
    """The `limit` labels with the most boxes over all domains, sorted. Detections break ties."""
    boxes, detections = Counter[int](), Counter[int]()
    for analysis in analyses:
        for (actual, predicted), count in analysis.confusion.items():
            boxes[actual] += count
            detections[predicted] += count
    labels = sorted({*boxes, *detections} - {BACKGROUND})
    return sorted(sorted(labels, key=lambda label: (-boxes[label], -detections[label]))[:limit])


def confusion_matrix(analysis: Analysis, classes: Sequence[str], labels: Sequence[int]) -> Matrix:
    others = {label for cell in analysis.confusion for label in cell} - {BACKGROUND, *labels}
    size = len(labels) + bool(others) + 1
    indices = {label: index for index, label in enumerate(labels)} | {BACKGROUND: size - 1}
    counts = np.zeros((size, size), int)
    for (actual, predicted), count in analysis.confusion.items():
        counts[indices.get(actual, size - 2), indices.get(predicted, size - 2)] += count
    mistakes = [
        (classes[actual], classes[predicted], count)
        for (actual, predicted), count in analysis.confusion.most_common()
        if actual != predicted and BACKGROUND not in (actual, predicted)
    ]
    fractions = np.nan_to_num(ratio(counts, counts.sum(1, keepdims=True)))
    names = [classes[label] for label in labels]
    return Matrix(names, len(others), counts, fractions, mistakes[:_MAX_MISTAKES])


def class_rates(analysis: Analysis, classes: int) -> np.ndarray:
    """Each class's precision and recall [K, 2] at the threshold; NaN without a denominator."""
    correct, totals = np.zeros((classes, 1)), np.zeros((classes + 1, 2))  # Row -1 is BACKGROUND.
    for (actual, predicted), count in analysis.confusion.items():
        totals[predicted, 0] += count
        totals[actual, 1] += count
        if actual == predicted:
            correct[actual] = count
    return ratio(correct, totals[:classes])
