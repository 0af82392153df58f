"""Plots of the measurements from `measure_adapter`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from PIL import Image

from cauvis_lit.visualization.figures import render

_Values = Mapping[str, Any]
_NOISE = 1e-7  # Below this fraction of the largest value, there is only float32 rounding.


def draw_plot(name: str, values: _Values, image: Image.Image) -> Image.Image:
    """One of `PLOTS`. An ablated adapter gets a note instead, which replaces any earlier plot."""
    plot, needed, part = PLOTS[name]
    figure = Figure((6, 1), dpi=110, layout="constrained")
    if needed in values["taps"][0]:
        plot(figure, values, image)
    else:
        figure.text(0.5, 0.5, f"This adapter has no {part}.", ha="center", va="center")
    return render(figure)


def _by_tap(figure: Figure, values: _Values, rows: int, title: str) -> list[tuple[Any, Any]]:
    """Pairs each tap's measurements with its column of axes."""
    taps = values["taps"]
    figure.set_size_inches(max(7, 3.8 * len(taps)), 0.8 + 2.7 * rows)
    figure.suptitle(title)
    columns = figure.subplots(rows, len(taps), squeeze=False).T
    for tap, column in zip(taps, columns, strict=True):
        column[0].set_title(f"After block {tap['block']}")
    return list(zip(taps, columns, strict=True))


def _attention(figure: Figure, values: _Values, image: Image.Image) -> None:
    count, tied = values["prompts"]["count"], values["prompts"]["distinct"] == 1
    title = "Attention to the prompts" + (" is uniform, as they are all equal" if tied else "")
    grey, (width, height) = image.convert("L"), image.size
    for tap, (first, second, third) in _by_tap(figure, values, 3, title):
        favourite, largest, mean = (
            np.array(tap["attention"][key]) for key in ("favourite", "largest", "mean")
        )
        labels = "Each patch's top prompt\n(the 20 most common are coloured)", "Its weight"
        for axes, label in zip((first, second), labels, strict=True):
            axes.imshow(grey, "gray", extent=(0, width, height, 0))
            axes.set(xticks=[], yticks=[], xlabel=label)
        over = {"alpha": 0.6, "extent": (0, width, height, 0), "interpolation": "nearest"}
        order = np.argsort(np.argsort(-np.bincount(favourite.ravel()), kind="stable"))
        first.imshow(np.ma.masked_greater(order[favourite], 19), "tab20", vmin=0, vmax=20, **over)
        top = max(1.01, largest.max() * count)
        shown = second.imshow(largest * count, "inferno", vmin=1, vmax=top, **over)
        figure.colorbar(shown, label="× uniform", shrink=0.6)
        third.stairs(mean * count, baseline=1, fill=True, edgecolor="C0", linewidth=1)
        reach = max(0.01, 1.1 * abs(mean * count - 1).max())
        third.set(xlabel="Prompt", ylabel="Mean weight, × uniform")
        third.set_ylim(max(0, 1 - reach), 1 + reach)


def _singular_values(figure: Figure, values: _Values, _: Image.Image) -> None:
    labels = {"scores": "Scores", "after_svd": "After the SVD", "weights": "After the softmax"}
    for tap, (axes,) in _by_tap(figure, values, 1, "Singular values of the attention"):
        for name, spectrum in tap["singular_values"].items():
            ranks, style = range(1, len(spectrum) + 1), ".--" if name == "after_svd" else ".-"
            colour = f"C{list(labels).index(name)}"
            axes.plot(ranks, spectrum, style, color=colour, markersize=4, label=labels[name])
        top = max(spectrum[0] for spectrum in tap["singular_values"].values())
        axes.set(xscale="log", yscale="log", ylim=(top * _NOISE * 10, top * 3), xlabel="Rank")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)


def _spectrum(figure: Figure, values: _Values, _: Image.Image) -> None:
    title = "Amplitudes in the Fourier branch, along the tokens and over the patch grid"
    for tap, (line, *maps) in _by_tap(figure, values, 3, title):
        top = max(np.max(tap["spectrum"]["before"]["grid"]), 1e-30)
        scale = LogNorm(top * _NOISE, top)
        for (side, spectrum), axes in zip(tap["spectrum"].items(), maps, strict=True):
            along, grid = (np.maximum(spectrum[key], top * _NOISE) for key in ("tokens", "grid"))
            cycles = np.arange(len(along)) / grid.size
            line.semilogy(cycles, along, linewidth=1, label=f"{side.title()} the filter")
            up, left = -(np.array(grid.shape) // 2) - 0.5
            extent = (left, left + grid.shape[1], up + grid.shape[0], up)
            figure.colorbar(axes.imshow(grid, norm=scale, extent=extent, interpolation="nearest"))
            axes.set(title=f"{side.title()} the filter", xlabel="Cycles across the image")
            axes.locator_params(integer=True)
        line.set(xlabel="Cycles per token")
        line.legend(loc="upper right")


def _branches(figure: Figure, values: _Values, _: Image.Image) -> None:
    labels = {
        "features": "The ViT's features, X",
        "rescaling": "Their rescaling, (δ − 1)·X",
        "main": "Main branch, α·m",
        "fourier": "Fourier branch, β·f",
    }
    figure.set_size_inches(8, 4.5)
    axes, blocks = figure.subplots(), values["blocks"]
    for name, style in zip(blocks[0]["rms"], ("o-", ".-", "s-", "x--"), strict=False):
        sizes = [block["rms"][name] for block in blocks]
        axes.plot(sizes, style, label=labels[name] + ("" if any(sizes) else ": zero"))
    axes.set_yscale("log", nonpositive="mask")
    axes.set(xlabel="Block", xticks=range(len(blocks)), ylabel="Root mean square")
    axes.set_title("What the adapter adds, beside the features")
    figure.legend(loc="outside lower center", ncols=2)


def _prompts(figure: Figure, values: _Values, _: Image.Image) -> None:
    figure.set_size_inches(8, 3.5)
    axes, prompts = figure.subplots(), values["prompts"]
    axes.plot(prompts["from_mean"], ".", clip_on=False)
    axes.set_ylim(0, 1.1 * max(prompts["from_mean"]) if prompts["distinct"] > 1 else 1)
    axes.set(xlabel="Prompt", ylabel="Distance from their mean ÷ their RMS")
    axes.set_title(f"Distinct prompts: {prompts['distinct']:,} of {prompts['count']:,}")


# By file name: the function, the key that it needs in a tap, and the adapter part behind that key.
PLOTS: dict[str, tuple[Callable[[Figure, _Values, Image.Image], None], str, str]] = {
    "attention.png": (_attention, "attention", "prompts"),
    "singular_values.png": (_singular_values, "attention", "prompts"),
    "spectrum.png": (_spectrum, "spectrum", "Fourier branch"),
    "branches.png": (_branches, "block", "blocks"),
    "prompts.png": (_prompts, "attention", "prompts"),
}
