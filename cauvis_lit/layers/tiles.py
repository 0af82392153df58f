"""Merges the detections of a large image's overlapping tiles.

A window is a tile's place in its image, as xyxy in pixels.
"""

import numpy as np
import torch

from cauvis_lit.sizes import OVERLAP
from cauvis_lit.structures import BatchDetections

_EDGE = 0.02  # Of a tile's side. A box that ends this close to an edge may have been cut by it.
_SAME_IOU = 0.5


def merge_tiles(detections: BatchDetections, windows: np.ndarray, count: int) -> BatchDetections:
    """One image's best detections [1, count], from those of its tiles in their own pixels.

    Detections of two tiles are one object if they agree in the area that the tiles share. The
    object gets the best one's score and box, which the others extend past that tile's edges.
    """
    boxes, scores, labels = (part.flatten(0, 1).cpu().numpy() for part in detections)
    tiles = np.repeat(np.arange(len(windows)), detections.scores.shape[1])
    boxes = boxes + windows[tiles][:, [0, 1, 0, 1]].astype(np.float32)
    rows = np.flatnonzero((scores != 0) & ~_is_sliver(boxes, windows[tiles]))
    rows = rows[np.argsort(-scores[rows], kind="stable")][: 4 * count]  # Four tiles can overlap.
    boxes, scores, labels, tiles = boxes[rows], scores[rows], labels[rows], tiles[rows]

    free, kept, windows = np.ones(len(rows), bool), list[int](), windows[tiles]
    while free.any() and len(kept) < count:
        kept.append(best := int(free.argmax()))
        free[best], pieces = False, [best]
        for piece in pieces:  # The list grows as the object is followed from tile to tile.
            others = np.flatnonzero(free & (labels == labels[best]))
            others = others[~np.isin(tiles[others], tiles[pieces])]
            others = others[_shared_iou(boxes, windows, piece, others) > _SAME_IOU]
            others = others[np.unique(tiles[others], return_index=True)[1]]  # Each tile's best.
            free[others] = False
            pieces += others.tolist()
        low, high, window = boxes[pieces, :2].min(0), boxes[pieces, 2:].max(0), windows[best]
        is_outside = np.r_[low < window[:2], high > window[2:]]
        boxes[best] = np.where(is_outside, np.r_[low, high], boxes[best])

    merged = [np.zeros((1, count, *x.shape[1:]), x.dtype) for x in (boxes, scores, labels)]
    for padded, column in zip(merged, (boxes, scores, labels), strict=True):
        padded[0, : len(kept)] = column[kept]
    return BatchDetections(*map(torch.from_numpy, merged))


def _is_sliver(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Whether each box is cut by a seam and lies within the overlap, where the next tile has it."""
    sides, lengths = (np.tile(x[:, 2:] - x[:, :2], 2) for x in (windows, boxes))
    is_seam = windows != [0, 0, *windows[:, 2:].max(0)]
    is_cut = is_seam & (abs(boxes - windows) < _EDGE * sides)
    return (is_cut & (lengths < (OVERLAP - 2 * _EDGE) * sides)).any(1)


def _shared_iou(boxes: np.ndarray, windows: np.ndarray, row: int, others: np.ndarray) -> np.ndarray:
    """The IoU of one box with the others, counting only what both their tiles show."""
    first = _intersection(boxes[row], windows[others])
    second = _intersection(boxes[others], windows[row])
    shared = _area(_intersection(first, second))
    return shared / np.maximum(_area(first) + _area(second) - shared, 1e-9)


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where([True, True, False, False], np.maximum(a, b), np.minimum(a, b))


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)
