"""VOC's 11-point average precision at IoU 0.5, as MMDetection's `eval_map` computes it."""

import numpy as np

from cauvis_lit.structures import Detections, GroundTruth

WRONG, IGNORED = -1, -2
"""In a match: a detection that finds no box, and one that is neither right nor wrong."""

# The rounding is part of the protocol: a recall of exactly 0.3 misses 0.30000000000000004.
_RECALLS = np.arange(11) * 0.1


def average_precision(found: Detections, truth: GroundTruth) -> float | None:
    """The AP of one class, or None where it has no box that counts."""
    positives = int(np.count_nonzero(~truth.difficult))
    if not positives:
        return None
    return float(precision_at(_RECALLS, match(found, truth)[1], positives).mean())


def match(found: Detections, truth: GroundTruth) -> tuple[np.ndarray, np.ndarray]:
    """The detections' rows, best first, and for each the row of the box that it finds.

    A detection goes to the box that it overlaps most, whatever their labels. If that one is
    difficult, it is IGNORED. A box is found by its first detection, and any later one is WRONG; so
    a threshold only cuts the result short.
    """
    order = np.argsort(-found.scores, kind="stable")
    rows = np.lexsort([truth.difficult, truth.images])  # Counted boxes win ties.
    target = best_boxes(found, truth.take(rows))[order]
    hits = np.flatnonzero(target >= 0)
    boxes = rows[target[hits]]
    first = np.unique(boxes, return_index=True)[1]
    target[hits] = WRONG
    target[hits[first]] = boxes[first]
    target[hits[truth.difficult[boxes]]] = IGNORED
    return order, target


def precision_at(recalls: np.ndarray, target: np.ndarray, positives: int) -> np.ndarray:
    """Of a match, the best precision at each of these recalls or a higher one; 0 past its last."""
    ranks = np.flatnonzero(target[target != IGNORED] >= 0) + 1
    right = np.arange(1, len(ranks) + 1)
    best = np.maximum.accumulate(np.append(right / ranks, 0)[::-1])[::-1]
    return best[np.searchsorted(right / positives, recalls)]


def best_boxes(found: Detections, truth: GroundTruth) -> np.ndarray:
    """For each detection, the row of the box in its image with the highest IoU, or -1 under 0.5."""
    row, end = (np.searchsorted(truth.images, found.images, side) for side in ("left", "right"))
    best, best_iou = np.full(len(row), -1), np.zeros(len(row), np.float32)
    for start in range(0, len(row), 2**16):
        # Each round tries the next box of every image that has one.
        active = np.arange(start, min(start + 2**16, len(row)))
        while len(active := active[row[active] < end[active]]):
            iou = _iou(found.boxes.take(active, 0).T, truth.boxes.take(row[active], 0).T)
            better = iou > best_iou[active]
            best[active[better]], best_iou[active[better]] = row[active[better]], iou[better]
            row[active] += 1
    return np.where(best_iou >= 0.5, best, -1)


def _iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of boxes [4, N], whose sides count both end pixels: VOC's legacy coordinates."""
    width, height = (
        (np.minimum(first[a + 2], second[a + 2]) - np.maximum(first[a], second[a]) + 1).clip(min=0)
        for a in (0, 1)
    )
    one, other = ((box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (first, second))
    return width * height / (one + other - width * height).clip(min=1e-6)
