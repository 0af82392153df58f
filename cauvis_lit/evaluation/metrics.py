"""The figures of `metrics.json`: both protocols for each class and domain, and both means."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from cauvis_lit.evaluation.coco import coco_precision
from cauvis_lit.evaluation.voc import average_precision
from cauvis_lit.structures import Detections, GroundTruth

METRICS = ("ap50_published", "ap50", "map_50", "map")


def score_domain(
    found: Detections, truth: GroundTruth, images: int, classes: Sequence[str], min_size: float
) -> dict[str, Any]:
    """A domain's figures: the means over those classes that have a box that counts."""
    has_objects = np.isin(found.images, truth.images)
    by_class = {}
    for label, name in enumerate(classes):
        chosen = found.labels == label
        mine, true = found.take(chosen), truth.take(truth.labels == label)
        # The published protocol ignores small boxes, and never sees an image without objects.
        small = (true.boxes[:, 2:] - true.boxes[:, :2]).min(1) < min_size
        published = mine.take(has_objects[chosen]), true._replace(difficult=true.difficult | small)
        coco, coco_50 = coco_precision(mine, true)
        by_class[name] = {
            "ap50_published": average_precision(*published),
            "ap50": average_precision(mine, true),
            "map_50": coco_50,
            "map": coco,
            "boxes": len(true.labels),
        }
    counts = {"images": images, "boxes": len(truth.labels)}
    # Where all boxes are ignored, the published protocol gives 0.
    means = _means(by_class.values(), otherwise=0.0 if len(truth.labels) else None)
    return means | counts | {"classes": by_class}


def summarise(
    domains: Mapping[str, Mapping[str, Any]], unseen: Collection[str] | None = None
) -> dict[str, Any]:
    """Add the means to the domains' figures. The first is the source; by default, the only one."""
    names = [name for name in list(domains)[1:] if unseen is None or name in unseen]
    return {
        "domains": dict(domains),
        "mean_all": _means(domains.values()),
        "mean_unseen": _means([domains[name] for name in names]),
        "unseen": names,
    }


def _means(rows: Collection[Mapping[str, Any]], otherwise: float | None = None) -> dict[str, Any]:
    columns = {key: [row[key] for row in rows if row[key] is not None] for key in METRICS}
    return {key: fmean(values) if values else otherwise for key, values in columns.items()}
