"""Drawing boxes and text on PIL images."""

import colorsys
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_MATPLOTLIB = Path(find_spec("matplotlib").origin).parent  # type: ignore[union-attr, arg-type]
_FONT = str(_MATPLOTLIB / "mpl-data/fonts/ttf/DejaVuSans.ttf")
_MAX_NAME_LENGTH = 32


def draw_detections(
    image: np.ndarray, detections: Sequence[Mapping[str, Any]], classes: Sequence[str]
) -> Image.Image:
    """Draws boxes with their class and score. The first detection ends up on top.

    torchvision's `draw_bounding_boxes` does not scale its font, and cuts labels off at the edge.
    """
    picture = Image.fromarray(image)
    draw, size = ImageDraw.Draw(picture), max(11, round(sum(picture.size) / 140))
    items = [(item, classes.index(item["label"])) for item in reversed(detections)]
    for item, label in items:
        draw.rectangle(item["box"], outline=class_colour(label), width=max(2, size // 6))
    for item, label in items:  # Text comes last, so that no line crosses it.
        name = text_mask(display_name(item["label"], label), size)
        score = text_mask(f"{item['score']:.2f}", size)
        width, height = name.width + score.width, name.height
        left = max(0, min(int(item["box"][0]), picture.width - width))
        top = max(0, int(item["box"][1]) - height)
        picture.paste(class_colour(label), (left, top, left + width, top + height))
        picture.paste((0, 0, 0), (left, top), name)
        picture.paste((0, 0, 0), (left + name.width, top), score)
    return picture


@cache
def class_colour(label: int) -> tuple[int, ...]:
    """A colour light enough for black text. Consecutive labels get very different hues."""
    parts = colorsys.hsv_to_rgb((0.13 + label * 0.618) % 1, 0.6, 1)
    return tuple(round(255 * part) for part in parts)


@cache
def display_name(name: str, label: int) -> str:
    """The name as one short line, or the label's number if no font has its characters."""
    name = " ".join(name.split())
    name = name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"
    return name if _font_for(name) else f"#{label}"


@lru_cache(1024)
def text_mask(text: str, size: int) -> Image.Image:
    """Cached, because rendering text takes far longer than drawing a box."""
    font, margin = ImageFont.truetype(_font_for(text) or _FONT, size), size // 5
    mask = Image.new("L", (round(font.getlength(text)) + 2 * margin, size + 2 * margin))
    ImageDraw.Draw(mask).text((margin, size), text, 255, font, anchor="ls")
    return mask


@cache
def _font_for(text: str) -> str | None:
    """matplotlib's own font, which has the European scripts, or else a system font."""
    if text.isascii() and text.isprintable():
        return _FONT
    from cauvis_lit.visualization.system_fonts import fonts_for  # Late, to keep `check` fast.

    return next(fonts_for(text, _FONT), None)
