"""Turns polygons and rotated boxes into upright boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

POLYGONS = "polygons and other outlines, read as the boxes around them"
ROTATED = "rotated boxes, read as the upright boxes around them"
NO_BOXES = "points, lines and other shapes that give no box, left out"

Corners = tuple[float, ...]  # As xyxy.
Box = tuple[str, bool, Corners]  # The class name, whether the box is difficult, and its corners.


class Shape(NamedTuple):
    """Something that was drawn in a labelling tool."""

    box: Box
    group: object  # The shapes of one object share it, unless it is None.
    is_box: bool


def bounds(points: Sequence[float]) -> Corners:
    """The box around a polygon that is given as x, y, x, y and so on."""
    if len(points) < 4 or len(points) % 2:
        raise ValueError(f"a polygon of {len(points)} coordinates")
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def rotated_bounds(corners: Sequence[float], degrees: float) -> Corners:
    """The box around a box that is rotated about its centre, which is how CVAT stores one."""
    left, top, right, bottom = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height, x, y = right - left, bottom - top, (left + right) / 2, (top + bottom) / 2
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - across, y - down, x + across, y + down


def merge_groups(shapes: list[Shape]) -> list[Box]:
    """Outlines of one class and group become one box. A box in the group replaces them."""
    boxed = {(shape.box[0], str(shape.group)) for shape in shapes if shape.is_box}
    boxes: dict[object, Box] = {}
    for index, ((name, difficult, corners), group, is_box) in enumerate(shapes):
        key = index if is_box or group is None else (name, str(group))
        if key not in boxed:
            boxes[key] = (
                name,
                difficult,
                bounds(boxes[key][2] + corners) if key in boxes else corners,
            )
    return list(boxes.values())
