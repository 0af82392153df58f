"""LabelMe: a JSON file for each image."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from cauvis_lit.data.checks.problems import ERROR, Problem, counted
from cauvis_lit.data.formats.labels import Entry, Shape, boxes_of
from cauvis_lit.data.formats.parsing import (
    NO_BOXES,
    POLYGONS,
    around,
    objects_in,
    read_json,
    read_opening,
    to_flag,
    to_number,
    to_numbers,
)
from cauvis_lit.data.formats.tree import ORPHANS, Missing, Part, Tree, group_by_folder, parent
from cauvis_lit.errors import UserError

_OPENING = re.compile(rb'"(shapes"\s*:\s*\[|image(Data|Path)"\s*:)')


def find_labelme(tree: Tree, problems: list[Problem]) -> list[Part]:
    candidates = tree.files(".json")
    found = {file for file in candidates if _OPENING.search(read_opening(tree.path(file), 2**14))}
    folders = set(map(parent, found))
    # A broken file is known by its image and its neighbours.
    files = [f for f in candidates if f in found or (parent(f) in folders and tree.has_image(f))]
    return [
        Part(name, tree.path(parent(some[0])), (x for file in some for x in _read(tree, file)))
        for name, some in group_by_folder(files).items()
    ]


def _read(tree: Tree, file: str) -> Iterator[Entry | Problem]:
    path, mended = tree.path(file), Counter[str]()
    try:
        items = objects_in(path, content := read_json(path), "shapes")
        if "shapes" not in content:
            raise ValueError('it has no "shapes"')
        image = tree.image_named_by(file, str(content.get("imagePath")))
        shapes = [_read_shape(item, number, mended) for number, item in enumerate(items, 1)]
    except UserError as error:
        yield Problem.error(error)
    except ValueError as error:
        yield Problem(ORPHANS if isinstance(error, Missing) else ERROR, path, str(error))
    else:
        stated = to_number(content.get("imageWidth")), to_number(content.get("imageHeight"))
        yield Entry(tree.path(image), path, boxes_of(filter(None, shapes)), stated)
        yield from counted(mended, path)


def _read_shape(item: dict[str, Any], number: int, mended: Counter[str]) -> Shape | None:
    label, kind, points = (item.get(key) for key in ("label", "shape_type", "points"))
    if kind in ("point", "points", "line", "linestrip") or label in ("__ignore__", "_background_"):
        mended[NO_BOXES] += 1
        return None
    try:
        if not (isinstance(label, str | int) and str(label).strip()):
            raise ValueError('it has no "label"')
        if not (
            isinstance(points, list) and all(isinstance(p, list) and len(p) == 2 for p in points)
        ):
            raise ValueError('its "points" are not a list of [x, y]')
        corners = around(values := to_numbers([value for point in points for value in point]))
    except ValueError as error:
        raise ValueError(f"shape {number}: {error}") from error
    if kind == "circle":  # Its centre, and a point on it.
        x, y, radius = values[0], values[1], math.dist(values[:2], values[2:4])
        corners = [x - radius, y - radius, x + radius, y + radius]
    mended[POLYGONS] += kind != "rectangle"
    box = str(label).strip(), to_flag(item.get("difficult"), mended), corners
    return Shape(box, item.get("group_id"), kind == "rectangle")
