"""The report's line charts, as coordinates that the page draws in SVG.

matplotlib's fonts lack most scripts, and it reads `$` in a name as a formula. In our own SVG, names
stay text that the browser renders and shows as tooltips.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from cauvis_lit.evaluation.analysis import RECALLS, THRESHOLDS, Analysis
from cauvis_lit.loss.criterion import TERMS
from cauvis_lit.visualization.report.history import History

_MAX_POINTS = 250  # Per line. Longer logs are averaged down to this.


class Line(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    colour: int | None  # An index into the page's palette, or None for the bold line of a mean.


class Chart(NamedTuple):
    """Coordinates run from 0 to 1, starting at the bottom left."""

    kind: str  # The page has a title and a note for each.
    ticks: list[dict[float, str]]  # For each axis, the labels by coordinate.
    lines: list[Line]
    mark: float | None  # The x of a vertical line.


def domain_charts(analyses: Mapping[str, Analysis], threshold: float) -> list[Chart]:
    """A line for each domain that has boxes."""
    scored = [(name, item, n) for n, (name, item) in enumerate(analyses.items()) if item.curves]
    means = [Line(name, 100 * RECALLS, _mean_curve(item), n) for name, item, n in scored]
    charts = [_chart("domains", means, (100, 100))]
    for rate in ("f1", "recall"):
        lines = [
            Line(name, THRESHOLDS[::5], 100 * getattr(item.rates, rate)[::5], n)
            for name, item, n in scored
        ]
        charts.append(_chart(rate, lines, (1, None), threshold))
    return charts if scored else []


def class_chart(analysis: Analysis, classes: Sequence[str], labels: Sequence[int]) -> Chart:
    """A precision-recall curve for each of these labels, and the mean of all classes."""
    lines = [
        Line(classes[label], 100 * RECALLS, 100 * analysis.curves[label], index)
        for index, label in enumerate(labels)
        if label in analysis.curves
    ]
    kind = "classes" if len(lines) == len(analysis.curves) else "main classes"
    if len(analysis.curves) > 1 or not lines:
        lines.append(Line("mean of all classes", 100 * RECALLS, _mean_curve(analysis), None))
    return _chart(kind, lines, (100, 100))


def training_charts(history: History, step: int, metrics: Sequence[str]) -> list[Chart]:
    """The logged losses, scores and learning rate, with a mark at the checkpoint's step."""
    # Training scores only the source domain. `best/<domain>/…` holds the final scores, not a curve.
    scores = [name for name in history if name.endswith("/ap50")]
    scores = [name for name in scores if name == "best/ap50" or not name.startswith("best/")]
    source = max(scores, key=lambda name: len(history[name]), default="").removesuffix("/ap50")
    groups = {
        "loss": {"loss": "loss"},
        "scores": {key: f"{source}/{key}" for key in metrics},
        "lr": {"lr": "lr"},
    }
    for term in TERMS:
        names = [name for name in sorted(history) if name.endswith(f"_{term}")]
        groups[term] = {name.removesuffix(f"_{term}"): name for name in names}
    charts = []
    for kind, columns in groups.items():
        scale = {"scores": 100, "lr": 10**6}.get(kind, 1)
        lines = [
            Line(name, _downsample(list(values)), scale * _downsample(list(values.values())), index)
            for index, (name, column) in enumerate(columns.items())
            if (values := history.get(column))
        ]
        if lines:
            charts.append(_chart(kind, lines, (None, None), step))
    return charts


def _mean_curve(analysis: Analysis) -> np.ndarray:
    return 100 * np.mean(list(analysis.curves.values()), 0)


def _downsample(values: Sequence[float]) -> np.ndarray:
    parts = np.array_split(np.array(values, float), min(len(values), _MAX_POINTS))
    return np.array([part.mean() for part in parts])


def _chart(
    kind: str, lines: list[Line], ends: tuple[int | None, int | None], mark: float | None = None
) -> Chart:
    """Each axis runs from 0 to its end, or to a round number above all values if that is None."""
    width = ends[0] or max([1, mark or 0, *(line.x.max() for line in lines)])
    height = ends[1] or max([0, *(line.y.max() for line in lines)]) or 1
    ticks = [
        MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=end >= 5).tick_values(0, end)
        for end in (width, height)
    ]
    width, height = (values[-1] for values in ticks)
    labels = [{value / values[-1]: f"{value:,.7g}" for value in values} for values in ticks]
    lines = [line._replace(x=line.x / width, y=line.y / height) for line in lines]
    return Chart(kind, labels, lines, None if mark is None else mark / width)
