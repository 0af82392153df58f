"""Pascal VOC: an XML file for each image, in `Annotations` or beside it."""

import math
import re
import xml.etree.ElementTree as ET
from collections import Counter
from functools import partial

from cauvis_lit.data.checks.problems import ERROR
from cauvis_lit.data.formats import parsing, paths, shapes
from cauvis_lit.data.formats.cvat import is_cvat
from cauvis_lit.data.formats.labels import IN_NO_SPLIT, ORPHANS, UNLISTED, Entry, NotFound, RawSplit
from cauvis_lit.data.formats.parsing import to_number
from cauvis_lit.data.formats.paths import key_of, parent
from cauvis_lit.data.formats.split_lists import is_class_list, read_list
from cauvis_lit.data.formats.tree import Tree

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_LIST = re.compile(r"(.*/|)ImageSets/(?:Main/)?([^/]+)\.txt", re.I)


def read_splits(tree: Tree) -> list[RawSplit]:
    """The splits that `ImageSets` lists, or else those of the folders."""
    files = [file for file in tree.files(".xml") if not is_cvat(tree, file)]
    by_key, splits, listed = {key_of(paths.stem(file)): file for file in files}, [], set[str]()
    for listing in tree.files(".txt") if files else ():
        if (match := _LIST.fullmatch(listing)) and not is_class_list(tree, listing):
            split = RawSplit(match[1] + match[2], tree.path(listing))
            find = partial(_find_annotation, by_key, match[1])
            listed.update(own := read_list(split, split.source, find))
            splits.append(_read_files(tree, split, own, ERROR))
    if listed:
        tree.lists_read.update(split.source for split in splits)
        rest = [file for file in files if file not in listed]
        return [*splits, _read_files(tree, RawSplit(UNLISTED, str(tree.root)), rest, ORPHANS)]
    # A folder in which no XML file has an image holds something other than labels.
    if folders := {parent(file) for file in files if _has_image(tree, file)}:
        tree.report(IN_NO_SPLIT, *(file for file in files if parent(file) not in folders))
        files = [file for file in files if parent(file) in folders]
    return [
        _read_files(tree, RawSplit(name, tree.path(parent(group[0]))), group, ORPHANS)
        for name, group in paths.group_by_folder(files if folders or files[1:] else []).items()
    ]


def parse(path: str) -> ET.Element:
    root = parsing.read_xml(path, parsing.ANNOTATION_MIB)
    if root.tag.lower() != "annotation":
        raise ValueError(f"not a VOC annotation: it holds <{root.tag}>")
    return root


def read_boxes(root: ET.Element, notes: Counter[str], rotate: bool) -> list[shapes.Box]:
    """With `rotate`, CVAT's rotation of a box is applied. Otherwise its corners are as written."""
    return parsing.read_each("object", root.findall("object"), _read_object, notes, rotate)


def _has_image(tree: Tree, file: str) -> bool:
    try:
        return bool(tree.image_of(file))
    except ValueError as error:
        return not isinstance(error, NotFound)


def _find_annotation(by_key: dict[str, str], folder: str, name: str) -> str:
    for spelling in (name, paths.without_image_suffix(name)):
        for end in paths.endings(spelling.replace("\\", "/")):
            if file := by_key.get(key_of(folder + end)):
                return file
    raise NotFound(f"there is no XML file for {name!r:.200}")


def _read_files(tree: Tree, split: RawSplit, files: list[str], if_missing: str) -> RawSplit:
    for file in files:
        with split.reading(path := tree.path(file), if_missing) as notes:
            root = parse(path)
            image = tree.path(tree.image_of(file, stated=root.findtext("filename", "")))
            width = height = 0.0
            if (size := root.find("size")) is not None:
                width, height = (to_number(size.findtext(tag)) for tag in ("width", "height"))
            split.entries.append(Entry(image, path, read_boxes(root, notes, True), (width, height)))
    return split


def _read_object(item: ET.Element, notes: Counter[str], rotate: bool) -> shapes.Box:
    if not (name := item.findtext("name", "").strip()):
        raise ValueError("it has no <name>")
    difficult = parsing.to_flag(item.findtext("difficult"), notes)
    if (box := item.find("bndbox")) is None:
        if (polygon := item.find("polygon")) is None:
            raise ValueError("it has no <bndbox>")
        notes[shapes.POLYGONS] += 1
        # Roboflow writes <x1>, <y1> and so on, and LabelMe writes <pt> with <x> and <y>.
        points = [point.text for point in polygon.iter() if re.fullmatch(r"[xy]\d*", point.tag)]
        return name, difficult, shapes.bounds(parsing.to_numbers(points))
    left, top, right, bottom = [_read_number(box, tag) for tag in _CORNERS]
    for axis, low, high in (("x", left, right), ("y", top, bottom)):
        if 0 <= high < low:  # Single-DGOD has -1 for some coordinates. Such a box is just empty.
            raise ValueError(f"{axis}max {high:g} is less than {axis}min {low:g}")
    corners: shapes.Corners = left, top, max(left, right), max(top, bottom)
    for extras in item.findall("attributes") if rotate else ():
        if abs(angle := to_number(extras.findtext("attribute[name='rotation']/value"))) > 0:
            notes[shapes.ROTATED] += 1
            corners = shapes.rotated_bounds(corners, angle)
    return name, difficult, corners


def _read_number(box: ET.Element, tag: str) -> float:
    if (text := box.findtext(tag)) is None:
        raise ValueError(f"it has no <{tag}>")
    if math.isnan(value := to_number(text)):
        raise ValueError(f"<{tag}> is {text.strip()!r:.40}, not a number of pixels")
    return value
