"""Detections drawn on their image."""

import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def draw_detections(
    image: np.ndarray, detections: Sequence[Mapping[str, Any]], classes: Sequence[str]
) -> Image.Image:
    """Boxes with their class and score, the best on top.

    torchvision's drawing has no font that grows with the image, and cuts labels off at its edge.
    """
    picture = Image.fromarray(image)
    draw, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 500))
    font = ImageFont.load_default(6 + 5 * unit)
    for item in reversed(detections):
        hue = classes.index(item["label"]) * 0.618 % 1  # Neighbours get distant hues.
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.65, 1))
        draw.rectangle(item["box"], outline=colour, width=unit + 1)
        text = f"{item['label']} {item['score']:.2f}"
        _, _, width, height = draw.textbbox((0, 0), text, font)
        left = max(0, min(item["box"][0], picture.width - width - 2))
        top = max(0, item["box"][1] - height - 1)
        draw.rectangle((left, top, left + width + 2, top + height + 1), colour)
        draw.text((left + 1, top), text, "black", font)
    return picture
