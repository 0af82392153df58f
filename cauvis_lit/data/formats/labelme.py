"""LabelMe: a JSON file for each image."""

import math
import re
from collections import Counter
from typing import Any

from cauvis_lit.data.formats import parsing
from cauvis_lit.data.formats.labels import ORPHANS, Entry, RawSplit
from cauvis_lit.data.formats.paths import group_by_folder, parent
from cauvis_lit.data.formats.shapes import NO_BOXES, POLYGONS, Shape, bounds, merge_groups
from cauvis_lit.data.formats.tree import Tree

_HEAD = re.compile(rb'"(shapes"\s*:\s*\[|image(Data|Path)"\s*:)')


def read_splits(tree: Tree) -> list[RawSplit]:
    files, splits = tree.files(".json"), []
    found = {file for file in files if _HEAD.search(parsing.read_head(tree.path(file), 2**14))}
    folders = set(map(parent, found))
    # A broken file is recognised by its image and its neighbours.
    files = [f for f in files if f in found or (parent(f) in folders and tree.paired_with(f))]
    for name, group in group_by_folder(files).items():
        splits.append(split := RawSplit(name, tree.path(parent(group[0]))))
        for file in group:
            with split.reading(tree.path(file), if_missing=ORPHANS) as notes:
                split.entries.append(_read_file(tree, file, notes))
    return splits


def _read_file(tree: Tree, file: str, notes: Counter[str]) -> Entry:
    content = parsing.read_json(path := tree.path(file))
    items = parsing.objects_in(path, content, "shapes")
    if "shapes" not in content:
        raise ValueError('it has no "shapes"')
    image = tree.image_of(file, stated=str(content.get("imagePath")))
    boxes = merge_groups(parsing.read_each("shape", items, _read_shape, notes))
    width, height = (parsing.to_number(content.get(key)) for key in ("imageWidth", "imageHeight"))
    return Entry(tree.path(image), path, boxes, (width, height))


def _read_shape(item: dict[str, Any], notes: Counter[str]) -> Shape | None:
    label, kind, points = (item.get(key) for key in ("label", "shape_type", "points"))
    if kind in ("point", "points", "line", "linestrip") or label in ("__ignore__", "_background_"):
        notes[NO_BOXES] += 1
        return None
    if not (isinstance(label, str | int) and str(label).strip()):
        raise ValueError('it has no "label"')
    if not (isinstance(points, list) and all(isinstance(p, list) and len(p) == 2 for p in points)):
        raise ValueError('its "points" are not a list of [x, y]')
    corners = bounds(values := parsing.to_numbers([value for point in points for value in point]))
    if kind == "circle":  # The points are its centre and one on its edge.
        x, y, radius = values[0], values[1], math.dist(values[:2], values[2:4])
        corners = x - radius, y - radius, x + radius, y + radius
    notes[POLYGONS] += kind != "rectangle"
    box = str(label).strip(), parsing.to_flag(item.get("difficult"), notes), corners
    return Shape(box, item.get("group_id"), kind == "rectangle")
