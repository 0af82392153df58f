"""Scores under corruption: their means, as Michaelis et al. define them, a table and a plot."""

import io
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from PIL import Image
from rich import box
from rich.table import Column, Table

from cauvis_lit.data.corruptions import GROUPS, SEVERITIES
from cauvis_lit.evaluation.metrics import METRICS
from cauvis_lit.visualization.table import LEAST_DIVISOR, per_cent

SHOWN = "ap50"

Scores = Mapping[str, float]
Grid = Mapping[str, Mapping[str, Scores]]
"""By corruption, then by severity as JSON's text."""


def mean_performance(clean: Scores, grid: Grid) -> dict[str, Any]:
    """mPC, the mean over corruptions of the mean over severities, and rPC, its share of `clean`."""
    mean = {key: fmean(_mean(row, key) for row in grid.values()) for key in METRICS}
    relative = {key: mean[key] / clean[key] if clean[key] else None for key in METRICS}
    return {"mpc": mean, "rpc": relative}


def robustness_table(clean: Scores, grid: Grid) -> Table:
    levels = list(next(iter(grid.values())))
    columns = (Column(name, justify="right") for name in (*levels, "mean"))
    table = Table(f"{SHOWN} by severity", *columns, box=box.SIMPLE_HEAD)
    for name, row in grid.items():
        cells = *(row[level][SHOWN] for level in levels), _mean(row, SHOWN)
        table.add_row(name, *map(per_cent, cells))
    table.add_section()
    means = mean_performance(clean, grid)
    for title, score in (
        ("clean", clean[SHOWN]),
        ("mean under corruption (mPC)", means["mpc"][SHOWN]),
        ("relative to clean (rPC)", means["rpc"][SHOWN] if clean[SHOWN] >= LEAST_DIVISOR else None),
    ):
        table.add_row(title, *[""] * len(levels), per_cent(score), style="bold")
    return table


def robustness_plot(clean: Scores, grid: Grid) -> Image.Image:
    groups = {title: [n for n in names if n in grid] for title, names in GROUPS.items()}
    groups = {title: names for title, names in groups.items() if names}
    figure = Figure((1 + 3 * len(groups), 4.4), dpi=120, layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for axes, (title, names) in zip(panels, groups.items(), strict=True):
        for name in names:
            scores = [100 * cell[SHOWN] for cell in (clean, *grid[name].values())]
            axes.plot([0, *map(int, grid[name])], scores, "o-", label=name.replace("_", " "))
        axes.set_xticks([0, *SEVERITIES], ["clean", *map(str, SEVERITIES)])
        axes.set(title=title.capitalize(), xlabel="Severity")
        axes.grid(alpha=0.3)
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False, fontsize=9
        )
    panels[0].set(ylabel="AP50, %", ylim=(0, None))
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return Image.open(file).convert("RGB")


def _mean(row: Mapping[str, Scores], key: str) -> float:
    return fmean(cell[key] for cell in row.values())
