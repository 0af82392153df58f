"""Places the labels of boxes so that they hide neither each other nor the boxes."""

from typing import NamedTuple

import numpy as np

_MAX_HIDDEN = 0.12  # The fraction of a box's area that all labels together may cover.
_MAX_LABELS = 100  # Only the first boxes are tried, which bounds the time in a crowd.


class Layout(NamedTuple):
    spots: np.ndarray  # [N] 0 to 2: above, inside and below on the left; 3 to 5: on the right.
    corners: np.ndarray  # [N, 2] each label's left and top.
    shown: np.ndarray  # [N] whether there is room for it.


def place_labels(
    boxes: np.ndarray,
    sizes: np.ndarray,
    picture: tuple[float, float],
    classes: np.ndarray | None = None,
) -> Layout:
    """Each label in turn takes the first spot at its box that has room, or is left out.

    Args:
        boxes: [N, 4] xyxy, the most important first.
        sizes: [N, 2] the labels' widths and heights.
        picture: Its width and height. All lengths are in pixels.
        classes: [N]. If given, each class first gets one label, even if that must hide more.
    """
    boxes = np.hstack([boxes[:, :2], np.maximum(boxes[:, 2:], boxes[:, :2] + 1)])
    (x1, y1, x2, y2), (width, height) = boxes.T, sizes.T
    corners = np.stack([(x, y) for x in (x1, x2 - width) for y in (y1 - height, y1, y2)])
    corners = corners.transpose(2, 0, 1)  # [N, 6, 2]
    inside = corners.clip(0, np.maximum(0, np.subtract(picture, sizes))[:, None])
    shifts, corners = abs(inside - corners).sum(2), inside
    labels = np.concatenate([corners, corners + sizes[:, None]], axis=2)
    spots, shown = shifts.argmin(1), np.zeros(len(boxes), bool)
    areas, hidden = (x2 - x1) * (y2 - y1), np.zeros(len(boxes))

    def show_best(rows: np.ndarray, limit: float) -> None:
        candidates = labels[rows].reshape(-1, 4)
        covered = _overlaps(candidates, boxes) / areas
        worst = np.where(covered > 0, covered + hidden, 0).max(1)
        worst[_overlaps(candidates, labels[shown, spots[shown]]).any(1)] = np.inf
        # Of the spots that have room, one that needs no shift into the picture is best.
        best = np.lexsort([shifts[rows].ravel(), worst.clip(min=_MAX_HIDDEN)])[0]
        if worst[best] < limit:
            row, spot = np.unravel_index(best, labels[rows].shape[:2])
            spots[rows[row]], shown[rows[row]] = spot, True
            hidden[:] += covered[best]

    for label in dict.fromkeys(() if classes is None else classes):
        show_best(np.flatnonzero(classes == label)[:_MAX_LABELS], np.inf)
    for rows in np.flatnonzero(~shown)[:_MAX_LABELS, None]:
        show_best(rows, _MAX_HIDDEN)
    return Layout(spots, corners[np.arange(len(boxes)), spots], shown)


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that each pair of boxes shares."""
    a, b = first.T[:, :, None], second.T[:, None]
    return (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(min=0).prod(0)
