"""COCO's average precision, from torchmetrics."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics.detection import MeanAveragePrecision

from cauvis_lit.ground_truth import GroundTruth
from cauvis_lit.structures import Detections

_MAX_DETECTIONS = 100  # COCO's limit for each image and class.


def coco_precision(detections: Detections, truth: GroundTruth) -> tuple[float | None, float | None]:
    """One class's AP over IoU 0.5 to 0.95, and at 0.5. None if it has only difficult boxes or none.

    Difficult boxes count as crowds. COCO scores each class on its own, so one call for each class
    gives the same result as one for all, in a fraction of the memory.
    """
    if truth.difficult.all():
        return None, None
    if not len(detections.scores):
        return 0.0, 0.0
    detections = detections.take(np.lexsort([-detections.scores, detections.images]))
    rank = np.arange(len(detections.images)) - np.searchsorted(detections.images, detections.images)
    limit = _MAX_DETECTIONS
    if np.bincount(truth.images[~truth.difficult]).max() > limit:
        limit = max(limit, int(rank.max()) + 1)  # Otherwise perfect detections would score under 1.
    detections = detections.take(rank < limit)
    images = np.union1d(detections.images, truth.images)
    metric = MeanAveragePrecision(
        # COCO's own thresholds. The default ones are rounded to float32, which changes the AP.
        iou_thresholds=np.linspace(0.5, 0.95, 10).tolist(),
        rec_thresholds=np.linspace(0, 1, 101).tolist(),
        max_detection_thresholds=[1, 10, limit],
        backend="faster_coco_eval",
        sync_on_compute=False,  # The caller has all ranks' detections.
    )
    metric.update(
        _by_image(images, detections, scores=detections.scores),
        _by_image(images, truth, iscrowd=truth.difficult.astype(np.int64)),
    )
    result = metric.compute()
    return float(result["map"]), float(result["map_50"])


def _by_image(
    images: np.ndarray, rows: Detections | GroundTruth, **extra: np.ndarray
) -> list[dict[str, Tensor]]:
    columns = {"boxes": rows.boxes, "labels": rows.labels.astype(np.int64), **extra}
    counts = np.diff(np.searchsorted(rows.images, images, "right"), prepend=0).tolist()
    parts = [torch.from_numpy(column).split(counts) for column in columns.values()]
    return [dict(zip(columns, item, strict=True)) for item in zip(*parts, strict=True)]
