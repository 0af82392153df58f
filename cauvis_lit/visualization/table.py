"""The metrics as a table for the terminal."""

import math
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from cauvis_lit.evaluation.metrics import METRICS

MIN_DIVISOR = 0.01  # A ratio to a lower score than this would be noise, and is not shown.

_CAPTION = "In per cent. map_50 and map are COCO's mAP50 and mAP50-95.\nap50 is VOC's AP50."
_PUBLISHED = " ap50_published follows the Cauvis paper's protocol."


def shown_metrics(metrics: Mapping[str, Any]) -> list[str]:
    """All metrics, but `ap50_published` only if it differs from `ap50` in some domain."""
    rows = metrics["domains"].values()
    differs = any(per_cent(row["ap50_published"]) != per_cent(row["ap50"]) for row in rows)
    return [key for key in METRICS if differs or key != "ap50_published"]


def metrics_table(metrics: Mapping[str, Any]) -> Table:
    keys = shown_metrics(metrics)
    columns = (Column(name, justify="right") for name in ("images", "boxes", *keys))
    caption = _CAPTION + (_PUBLISHED if "ap50_published" in keys else "")
    table = Table(Column("domain", overflow="fold"), *columns, box=box.SIMPLE_HEAD, caption=caption)
    for name, row in metrics["domains"].items():
        table.add_row(Text(name), f"{row['images']:,}", f"{row['boxes']:,}", *_cells(row, keys))
    table.add_section()
    for name in ("mean_all", "mean_unseen") if len(metrics["domains"]) > 1 else ():
        table.add_row(name, "", "", *_cells(metrics[name], keys), style="bold")
    return table


def per_cent(fraction: float | None) -> str:
    return "-" if fraction is None or math.isnan(fraction) else f"{100 * fraction:.1f}"


def _cells(row: Mapping[str, Any], keys: list[str]) -> list[str]:
    return [per_cent(row[key]) for key in keys]
