"""Drawing boxes and text on PIL images."""

import colorsys
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cauvis_lit.visualization.label_layout import place_labels

_MATPLOTLIB = Path(find_spec("matplotlib").origin).parent  # type: ignore[union-attr, arg-type]
_FONT = str(_MATPLOTLIB / "mpl-data/fonts/ttf/DejaVuSans.ttf")
_MAX_NAME_LENGTH = 32


def draw_detections(
    image: np.ndarray, detections: Sequence[Mapping[str, Any]], classes: Sequence[str]
) -> Image.Image:
    """Draws boxes with their class and score. In a crowd, the first detections get the labels.

    torchvision's `draw_bounding_boxes` does not scale its font, and its labels hide other boxes.
    """
    picture = Image.fromarray(image)
    draw, size = ImageDraw.Draw(picture), max(11, round(sum(picture.size) / 140))
    boxes, labels, texts = [], [], []
    for item in detections:
        boxes.append(item["box"])
        labels.append(classes.index(item["label"]))
        texts.append((display_name(item["label"], labels[-1]), f"{item['score']:.2f}"))
    for box, label in zip(boxes[::-1], labels[::-1], strict=True):
        draw.rectangle(box, outline=class_colour(label), width=max(2, size // 6))
    draw_labels(picture, np.reshape(boxes, (-1, 4)), np.array(labels), texts, size)
    return picture


def draw_labels(
    picture: Image.Image,
    boxes: np.ndarray,
    labels: np.ndarray,
    texts: Sequence[Sequence[str]],
    size: int,
) -> None:
    """Writes a label beside each xyxy box that has room for one. Each class gets one first.

    A label's text comes in parts, such as a name and a score, so that each is rendered only once.
    """
    masks = [[text_mask(part, size) for part in text] for text in texts]
    sizes = [(sum(mask.width for mask in parts), parts[0].height) for parts in masks]
    layout = place_labels(boxes.astype(int), np.reshape(sizes, (-1, 2)), picture.size, labels)
    for row in np.flatnonzero(layout.shown):
        (left, top), colour = layout.corners[row].tolist(), class_colour(int(labels[row]))
        for mask in masks[row]:
            picture.paste(colour, (left, top, left + mask.width, top + mask.height))
            picture.paste((0, 0, 0), (left, top), mask)
            left += mask.width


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
