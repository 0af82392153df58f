"""Where a detector fails in a domain: its curves, its threshold, and its errors at that threshold.

All rests on the matching of `ap50`. The results are small, so the detections need not be kept.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from cauvis_lit.evaluation.voc import IGNORED, WRONG, best_boxes, match, precision_at
from cauvis_lit.structures import BACKGROUND, Detections, GroundTruth

RECALLS = np.arange(101) / 100
THRESHOLDS = np.arange(1001) / 1000
"""Few digits, so that the figures are those of a threshold as a user types it."""

_USUAL_THRESHOLD = 0.3  # Where no detection is right, none is better than another.
_WORST_IMAGES = 6


class Rates(NamedTuple):
    """Counts over all classes, at each of THRESHOLDS. A rate without a denominator is NaN."""

    right: np.ndarray
    wrong: np.ndarray
    boxes: int

    @property
    def precision(self) -> np.ndarray:
        return share(self.right, self.right + self.wrong)

    @property
    def recall(self) -> np.ndarray:
        return share(self.right, self.boxes)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.right / (self.right + self.wrong + (self.boxes or np.nan))

    @property
    def best_threshold(self) -> float | None:
        """Of the thresholds with the best F1, the middle one, which has a margin on both sides."""
        if not self.right.any():
            return None
        best = np.flatnonzero(self.f1 == self.f1.max())
        return float(THRESHOLDS[best[len(best) // 2]])


class Outcomes(NamedTuple):
    """A row for each detection that counts, and for each box that none of them accounts for."""

    images: np.ndarray  # [N] indices
    boxes: np.ndarray  # [N, 4], the detection's if there is one
    true: np.ndarray  # [N] labels; BACKGROUND for a false alarm
    found: np.ndarray  # [N] labels; BACKGROUND for a missed box
    scores: np.ndarray  # [N]; 0 for a missed box

    def take(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes(*(column[rows] for column in self))


class Analysis(NamedTuple):
    curves: dict[int, np.ndarray]  # For each label with a box that counts, precision at RECALLS.
    rates: Rates
    threshold: float  # At which the rest is taken.
    confusion: Counter[tuple[int, int]]  # The outcomes, by true and found label.
    worst: list[Outcomes]  # Of each of the images with the most errors, the worst first.


def analyse_domain(
    found: Detections, truth: GroundTruth, classes: int, threshold: float | None = None
) -> Analysis:
    """Without a threshold, as for the source domain, it takes the domain's own best."""
    curves, counts = {}, np.zeros((2, len(THRESHOLDS)), int)
    targets = np.empty(len(found.scores), np.int32)
    for label in range(classes):
        rows, true = np.flatnonzero(found.labels == label), np.flatnonzero(truth.labels == label)
        order, target = match(found.take(rows), truth.take(true))
        rows = rows[order]
        if positives := int(np.count_nonzero(~truth.difficult[true])):
            curves[label] = precision_at(RECALLS, target, positives)
        for count, chosen in zip(counts, (target >= 0, target == WRONG), strict=True):
            count += np.searchsorted(-found.scores[rows[chosen]], -THRESHOLDS, "right")
        target[target >= 0] = true[target[target >= 0]]
        targets[rows] = target
    rates = Rates(counts[0], counts[1], int(np.count_nonzero(~truth.difficult)))
    if threshold is None:
        threshold = _USUAL_THRESHOLD if rates.best_threshold is None else rates.best_threshold
    # In float64, as `predict` compares: 0.7 in float32 is under 0.7.
    kept = np.greater_equal(found.scores, threshold, signature="dd->?") & (targets != IGNORED)
    outcomes = _outcomes(found.take(kept), targets[kept], truth)
    return Analysis(curves, rates, threshold, _confusion(outcomes, classes), _worst(outcomes))


def share(part: np.ndarray, whole: np.ndarray | int) -> np.ndarray:
    return part / np.where(whole, whole, np.nan)


def _outcomes(found: Detections, targets: np.ndarray, truth: GroundTruth) -> Outcomes:
    """Right detections keep their boxes. A wrong one may then take a missed box of another class.

    So the diagonal of the confusion matrix gives the precision and recall of the curves.
    """
    true = np.where(targets >= 0, found.labels, BACKGROUND)
    missed = truth.take(np.setdiff1d(np.flatnonzero(~truth.difficult), targets[targets >= 0]))
    rows = np.flatnonzero(targets == WRONG)
    nearest = best_boxes(found.take(rows), missed)
    rows, nearest = rows[nearest >= 0], nearest[nearest >= 0]
    rows = rows[missed.labels[nearest] != found.labels[rows]]
    order, mistaken = match(found.take(rows), missed)
    rows, mistaken = rows[order][mistaken >= 0], mistaken[mistaken >= 0]
    true[rows] = missed.labels[mistaken]
    missed = missed.take(np.delete(np.arange(len(missed.labels)), mistaken))
    nothing = np.full(len(missed.labels), BACKGROUND)
    parts = (
        (found.images, found.boxes, true, found.labels, found.scores),
        (missed.images, missed.boxes, missed.labels, nothing, np.zeros(len(nothing), np.float32)),
    )
    return Outcomes(*map(np.concatenate, zip(*parts, strict=True)))


def _confusion(outcomes: Outcomes, classes: int) -> Counter[tuple[int, int]]:
    cells = (outcomes.true - BACKGROUND) * (classes + 1) + outcomes.found - BACKGROUND
    cells, counts = np.unique(cells, return_counts=True)
    true, found = ((part + BACKGROUND).tolist() for part in np.divmod(cells, classes + 1))
    return Counter(dict(zip(zip(true, found, strict=True), counts.tolist(), strict=True)))


def _worst(outcomes: Outcomes) -> list[Outcomes]:
    images, errors = np.unique(outcomes.images[outcomes.true != outcomes.found], return_counts=True)
    worst = images[np.argsort(-errors, kind="stable")[:_WORST_IMAGES]]
    return [outcomes.take(outcomes.images == image) for image in worst]
