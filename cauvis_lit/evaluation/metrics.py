"""The metrics of `metrics.json` and `robustness.json`, by class and domain, and their means."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from cauvis_lit.evaluation.coco import coco_precision
from cauvis_lit.evaluation.voc import average_precision
from cauvis_lit.ground_truth import GroundTruth
from cauvis_lit.structures import Detections

METRICS = ("ap50_published", "ap50", "map_50", "map")

Scores = Mapping[str, float]  # By metric.
Grid = Mapping[str, Mapping[str, Scores]]  # By corruption, then by severity as a string.


def score_domain(
    detections: Detections, truth: GroundTruth, images: int, classes: Sequence[str], min_size: float
) -> dict[str, Any]:
    """A domain's metrics. The means skip classes whose ground truth is absent or all ignored."""
    has_objects = np.isin(detections.images, truth.images)
    by_class = {}
    for label, name in enumerate(classes):
        chosen = detections.labels == label
        predicted, actual = detections.take(chosen), truth.take(truth.labels == label)
        # The published protocol ignores small boxes, and skips images without objects.
        small = (actual.boxes[:, 2:] - actual.boxes[:, :2]).min(1) < min_size
        large_only = actual._replace(difficult=actual.difficult | small)
        coco, coco_50 = coco_precision(predicted, actual)
        by_class[name] = {
            "ap50_published": average_precision(predicted.take(has_objects[chosen]), large_only),
            "ap50": average_precision(predicted, actual),
            "map_50": coco_50,
            "map": coco,
            "boxes": len(actual.labels),
        }
    # If all boxes are ignored, the published protocol gives 0.
    means = _means(by_class.values(), default=0.0 if len(truth.labels) else None)
    return means | {"images": images, "boxes": len(truth.labels), "classes": by_class}


def summarise(
    domains: Mapping[str, Mapping[str, Any]], unseen: Collection[str] | None = None
) -> dict[str, Any]:
    """Add the means over domains. By default, every domain but the first counts as unseen."""
    names = [name for name in list(domains)[1:] if unseen is None or name in unseen]
    return {
        "domains": dict(domains),
        "mean_all": _means(domains.values()),
        "mean_unseen": _means([domains[name] for name in names]),
        "unseen": names,
    }


def mean_performance(clean: Scores, grid: Grid) -> dict[str, Any]:
    """Michaelis et al.'s mPC, the mean over severities and corruptions, and rPC, mPC ÷ `clean`."""
    mean = _means([_means(row.values()) for row in grid.values()])
    relative = {key: mean[key] / clean[key] if clean[key] else None for key in METRICS}
    return {"mpc": mean, "rpc": relative}


def _means(rows: Collection[Mapping[str, Any]], default: float | None = None) -> dict[str, Any]:
    columns = {key: [row[key] for row in rows if row[key] is not None] for key in METRICS}
    return {key: fmean(values) if values else default for key, values in columns.items()}
