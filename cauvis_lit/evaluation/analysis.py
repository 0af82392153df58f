"""Error analysis of a domain: precision-recall curves, the best threshold, and the errors at it.

It uses the matching of `ap50`. The result is small, so the detections need not be kept.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from cauvis_lit.evaluation.voc import FALSE_POSITIVE, IGNORED, best_boxes, match, precision_at
from cauvis_lit.ground_truth import GroundTruth
from cauvis_lit.structures import BACKGROUND, Detections

RECALLS = np.arange(101) / 100
THRESHOLDS = np.arange(1001) / 1000  # Three digits, so that a user can type one exactly.

_DEFAULT_THRESHOLD = 0.3  # Used when there is no true positive to choose one by.
_WORST_IMAGES = 6


class Rates(NamedTuple):
    """Counts over all classes, at each of THRESHOLDS. A rate without a denominator is NaN."""

    true_positives: np.ndarray
    false_positives: np.ndarray
    boxes: int

    @property
    def precision(self) -> np.ndarray:
        return ratio(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> np.ndarray:
        return ratio(self.true_positives, self.boxes)

    @property
    def f1(self) -> np.ndarray:
        detections = self.true_positives + self.false_positives
        return 2 * self.true_positives / (detections + (self.boxes or np.nan))

    @property
    def best_threshold(self) -> float | None:
        """The threshold with the best F1. If several tie, the middle one has the most margin."""
        if not self.true_positives.any():
            return None
        best = np.flatnonzero(self.f1 == self.f1.max())
        return float(THRESHOLDS[best[len(best) // 2]])


class Outcomes(NamedTuple):
    """A row for each detection that is not ignored, and for each missed ground-truth box."""

    images: np.ndarray  # [N] indices
    boxes: np.ndarray  # [N, 4], the detection's if there is one
    actual: np.ndarray  # [N] labels; BACKGROUND for a false positive
    predicted: np.ndarray  # [N] labels; BACKGROUND for a missed box
    scores: np.ndarray  # [N]; 0 for a missed box

    def take(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes(*(column[rows] for column in self))


class Analysis(NamedTuple):
    curves: dict[int, np.ndarray]  # The precision at RECALLS, for each label with ground truth.
    rates: Rates
    threshold: float  # The score threshold of `confusion` and `worst`.
    confusion: Counter[tuple[int, int]]  # By actual and predicted label.
    worst: list[Outcomes]  # One for each of the images with the most errors, the worst first.


def analyse_domain(
    detections: Detections, truth: GroundTruth, classes: int, threshold: float | None = None
) -> Analysis:
    """Without a threshold, as for the source domain, it uses the domain's own best."""
    curves, counts = {}, np.zeros((2, len(THRESHOLDS)), int)
    all_matches = np.empty(len(detections.scores), np.int32)
    for label in range(classes):
        rows, truth_rows = (np.flatnonzero(item.labels == label) for item in (detections, truth))
        order, matches = match(detections.take(rows), truth.take(truth_rows))
        rows = rows[order]
        if positives := int(np.count_nonzero(~truth.difficult[truth_rows])):
            curves[label] = precision_at(RECALLS, matches, positives)
        for count, chosen in zip(counts, (matches >= 0, matches == FALSE_POSITIVE), strict=True):
            count += np.searchsorted(-detections.scores[rows[chosen]], -THRESHOLDS, "right")
        matches[matches >= 0] = truth_rows[matches[matches >= 0]]
        all_matches[rows] = matches
    rates = Rates(counts[0], counts[1], int(np.count_nonzero(~truth.difficult)))
    if threshold is None:
        threshold = _DEFAULT_THRESHOLD if rates.best_threshold is None else rates.best_threshold
    # Compare in float64, as `predict` does: 0.7 in float32 is under 0.7.
    kept = (detections.scores >= np.float64(threshold)) & (all_matches != IGNORED)
    outcomes = _outcomes(detections.take(kept), all_matches[kept], truth)
    confusion = Counter(zip(outcomes.actual.tolist(), outcomes.predicted.tolist(), strict=True))
    return Analysis(curves, rates, threshold, confusion, _worst_images(outcomes))


def ratio(part: np.ndarray, whole: np.ndarray | int) -> np.ndarray:
    return part / np.where(whole, whole, np.nan)


def _outcomes(detections: Detections, matches: np.ndarray, truth: GroundTruth) -> Outcomes:
    """A false positive on a missed box of another class becomes one misclassification.

    True positives keep their boxes, so the confusion matrix agrees with the curves.
    """
    actual = np.where(matches >= 0, detections.labels, BACKGROUND)
    missed = truth.take(np.setdiff1d(np.flatnonzero(~truth.difficult), matches[matches >= 0]))
    rows = np.flatnonzero(matches == FALSE_POSITIVE)
    nearest = best_boxes(detections.take(rows), missed)
    rows, nearest = rows[nearest >= 0], nearest[nearest >= 0]
    rows = rows[missed.labels[nearest] != detections.labels[rows]]
    order, confused = match(detections.take(rows), missed)
    rows, confused = rows[order][confused >= 0], confused[confused >= 0]
    actual[rows] = missed.labels[confused]
    missed = missed.take(np.delete(np.arange(len(missed.labels)), confused))
    zeros = np.zeros(len(missed.labels), np.int8)
    parts = (
        (detections.images, detections.boxes, actual, detections.labels, detections.scores),
        (missed.images, missed.boxes, missed.labels, zeros + BACKGROUND, zeros),
    )
    return Outcomes(*map(np.concatenate, zip(*parts, strict=True)))


def _worst_images(outcomes: Outcomes) -> list[Outcomes]:
    is_error = outcomes.actual != outcomes.predicted
    images, errors = np.unique(outcomes.images[is_error], return_counts=True)
    worst = images[np.argsort(-errors, kind="stable")[:_WORST_IMAGES]]
    return [outcomes.take(outcomes.images == image) for image in worst]
