"""COCO's average precision, from torchmetrics."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics.detection import MeanAveragePrecision

from cauvis_lit.structures import Detections, GroundTruth

_MAX_DETECTIONS = 100  # For each image and class.


def coco_precision(found: Detections, truth: GroundTruth) -> tuple[float | None, float | None]:
    """One class's AP over IoU 0.5 to 0.95, and at 0.5; None where it has no box that counts.

    Difficult boxes count as crowds. COCO scores each class on its own, so a call for each gives
    its figures in a fraction of the memory.
    """
    if truth.difficult.all():
        return None, None
    if not len(found.scores):
        return 0.0, 0.0
    found = found.take(np.lexsort([-found.scores, found.images]))
    place = np.arange(len(found.images)) - np.searchsorted(found.images, found.images)
    found = found.take(place < _MAX_DETECTIONS)
    images = np.union1d(found.images, truth.images)
    metric = MeanAveragePrecision(
        # COCO's own thresholds. The default ones are rounded to float32, which moves the result.
        iou_thresholds=np.linspace(0.5, 0.95, 10).tolist(),
        rec_thresholds=np.linspace(0, 1, 101).tolist(),
        backend="faster_coco_eval",
        sync_on_compute=False,  # The caller has all ranks' detections.
    )
    metric.update(
        _by_image(images, found, scores=found.scores),
        _by_image(images, truth, iscrowd=truth.difficult.astype(np.int64)),
    )
    result = metric.compute()
    return float(result["map"]), float(result["map_50"])


def _by_image(
    images: np.ndarray, rows: Detections | GroundTruth, **more: np.ndarray
) -> list[dict[str, Tensor]]:
    columns = {"boxes": rows.boxes, "labels": rows.labels.astype(np.int64), **more}
    counts = np.diff(np.searchsorted(rows.images, images, "right"), prepend=0).tolist()
    parts = [torch.from_numpy(column).split(counts) for column in columns.values()]
    return [dict(zip(columns, item, strict=True)) for item in zip(*parts, strict=True)]
