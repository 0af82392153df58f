"""Detections drawn on their image."""

import colorsys
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_NAME_LENGTH = 32


def draw_detections(
    image: np.ndarray, detections: Sequence[Mapping[str, Any]], classes: Sequence[str]
) -> Image.Image:
    """Boxes with their class and score. Given best first, the best lie on top.

    torchvision's drawing has no font that grows with the image, and cuts labels off at its edge.
    """
    picture = Image.fromarray(image)
    draw, size = ImageDraw.Draw(picture), max(11, round(sum(picture.size) / 140))
    items = [(item, classes.index(item["label"])) for item in reversed(detections)]
    for item, label in items:
        draw.rectangle(item["box"], outline=class_colour(label), width=max(2, size // 6))
    for item, label in items:  # Afterwards, so that no line crosses a name.
        name = lettering(legible(item["label"], label), size)
        score = lettering(f"{item['score']:.2f}", size)
        width, height = name.width + score.width, name.height
        left = max(0, min(int(item["box"][0]), picture.width - width))
        top = max(0, int(item["box"][1]) - height)
        picture.paste(class_colour(label), (left, top, left + width, top + height))
        picture.paste((0, 0, 0), (left, top), name)
        picture.paste((0, 0, 0), (left + name.width, top), score)
    return picture


@cache
def class_colour(label: int) -> tuple[int, ...]:
    """Light enough for black letters. Neighbouring labels get distant hues."""
    parts = colorsys.hsv_to_rgb((0.13 + label * 0.618) % 1, 0.6, 1)
    return tuple(round(255 * part) for part in parts)


@cache
def legible(name: str, label: int) -> str:
    """One short line; the class's number where no font has the letters of its name."""
    name = " ".join(name.split())
    name = name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 1] + "…"
    return name if _font_for(name) else f"#{label}"


@lru_cache(1024)
def lettering(text: str, size: int) -> Image.Image:
    """A mask. Setting letters takes many times as long as the rest of a box."""
    font, margin = ImageFont.truetype(_font_for(text) or _FONT, size), size // 5
    mask = Image.new("L", (round(font.getlength(text)) + 2 * margin, size + 2 * margin))
    ImageDraw.Draw(mask).text((margin, size), text, 255, font, anchor="ls")
    return mask


@cache
def _font_for(text: str) -> str | None:
    """matplotlib's own font, which has the European scripts, or else one of this machine's."""
    if _has_letters(_FONT, text):
        return _FONT
    paths = sorted(font_manager.findSystemFonts())
    return next((path for path in paths if _has_letters(path, text)), None)


def _has_letters(path: str, text: str) -> bool:
    try:
        font = font_manager.get_font(path)
    except (OSError, RuntimeError):
        return False
    stand_ins = "LastResort" in font.postscript_name  # It claims every letter.
    return font.scalable and not stand_ins and all(map(font.get_char_index, map(ord, text)))
