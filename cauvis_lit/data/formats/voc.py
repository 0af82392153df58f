"""Pascal VOC: an XML file for each image, in `Annotations` or beside it."""

import math
import os
import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from cauvis_lit.data.checks.problems import ERROR, Problem, counted
from cauvis_lit.data.class_names import require_a_class
from cauvis_lit.data.formats.cvat import cvat_files
from cauvis_lit.data.formats.labels import Box, Entry, Labels
from cauvis_lit.data.formats.parsing import (
    ANNOTATION_MIB,
    POLYGONS,
    TURNED,
    around,
    around_turned,
    read_lines,
    read_xml,
    to_flag,
    to_number,
    to_numbers,
)
from cauvis_lit.data.formats.split_lists import is_class_list, read_list
from cauvis_lit.data.formats.tree import (
    ORPHANS,
    REST,
    UNLISTED,
    Missing,
    Part,
    Tree,
    endings,
    group_by_folder,
    parent,
    place,
    stem,
    without_image_suffix,
)
from cauvis_lit.data.images import IMAGE_SUFFIXES
from cauvis_lit.data.split import Reader, Split
from cauvis_lit.errors import UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_LIST = re.compile(r"(.*/|)ImageSets/(?:Main/)?([^/]+)\.txt", re.I)


class VOC(Reader):
    """VOC folders by their lists, with the coordinates taken as written.

    Args:
        train: The list of training images, from `data.root`.
        domains: Each domain's name and list of images. The first is the source domain.
    """

    def __init__(
        self, train: str = "ImageSets/Main/train.txt", domains: dict[str, str] | None = None
    ) -> None:
        self.train, self.domains = train, domains or {"val": "ImageSets/Main/val.txt"}

    def domain_names(self) -> list[str]:
        return list(self.domains)

    def read_training(self, root: Path, classes: Sequence[str]) -> Split:
        return read_voc(root / self.train, classes)

    def read_domain(self, root: Path, classes: Sequence[str], name: str) -> Split:
        return read_voc(root / self.domains[name], classes)


def read_voc(listing: Path, classes: Sequence[str]) -> Split:
    """The images that FOLDER/ImageSets/Main/NAME.txt lists, with their boxes of these classes."""
    if not (names := read_lines(listing)):
        raise UserError(f"{listing}: lists no images")
    folder = listing.absolute().parent.parent.parent
    images = _Files(folder / "JPEGImages", IMAGE_SUFFIXES, listing)
    annotations = _Files(folder / "Annotations", {".xml"}, listing)

    def items() -> Iterator[Entry | Problem]:
        for name in names:
            try:
                image, path = images.find(name), annotations.find(name)
                yield from _read_objects(_parse(path), path, image, turn=False)
            except UserError as error:
                yield Problem.error(error)

    labels = Labels.gather(items())
    split = labels.split(classes, images.folder)
    require_a_class(annotations.folder, labels.names, classes)
    return split


def find_voc(tree: Tree, problems: list[Problem]) -> list[Part]:
    """The splits that `ImageSets` lists, or else those of the folders."""
    files = sorted({*tree.files(".xml")}.difference(cvat_files(tree)))
    at, parts, listed = {place(stem(file)): file for file in files}, [], set[str]()
    for listing in tree.files(".txt") if files else ():
        if (found := _LIST.fullmatch(listing)) and not is_class_list(tree, listing):
            path = tree.path(listing)
            items = list(read_list(path, read_lines(path), partial(_listed, found[1], at)))
            listed.update(item for item in items if isinstance(item, str))
            parts.append(Part(found[1] + found[2], path, _read(tree, items, ERROR)))
    if listed:
        tree.lists_read.update(part.source for part in parts)
        rest = [file for file in files if file not in listed]
        return [*parts, Part(REST, str(tree.root), _read(tree, rest, ORPHANS))]
    # Not a folder of other XML files.
    folders = {parent(file) for file in files if _has_image(tree, file)}
    groups = group_by_folder(file for file in files if parent(file) in folders)
    if groups:
        problems += (Problem(UNLISTED, tree.path(f)) for f in files if parent(f) not in folders)
    elif files[1:]:
        groups = group_by_folder(files)
    return [
        Part(name, tree.path(parent(some[0])), _read(tree, some, ORPHANS))
        for name, some in groups.items()
    ]


def _has_image(tree: Tree, file: str) -> bool:
    try:
        return bool(tree.image_of(file))
    except ValueError as error:
        return not isinstance(error, Missing)


def _listed(base: str, at: dict[str, str], name: str) -> str:
    spellings = dict.fromkeys([name, without_image_suffix(name)])
    ends = (end for spelling in spellings for end in endings(spelling.replace("\\", "/")))
    if file := next(filter(None, (at.get(place(base + end)) for end in ends)), None):
        return file
    raise Missing(f"there is no XML file for {name!r:.200}")


def _read(tree: Tree, files: Iterable[str | Problem], if_missing: str) -> Iterator[Entry | Problem]:
    for file in files:
        if isinstance(file, Problem):
            yield file
            continue
        path = tree.path(file)
        try:
            root = _parse(path)
            image = tree.image_named_by(file, root.findtext("filename", ""))
            yield from _read_objects(root, path, tree.path(image), turn=True)
        except UserError as error:
            yield Problem.error(error)
        except ValueError as error:
            yield Problem(if_missing if isinstance(error, Missing) else ERROR, path, str(error))


class _Files:
    """A folder's files by their stem, from one listing: a call for each is slow over a network."""

    def __init__(self, folder: Path, suffixes: Collection[str], listing: Path) -> None:
        self.folder, self.listing = folder, listing
        self.names: dict[str, str] = {}
        self.twins: dict[str, str] = {}
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise UserError(f"{folder}: {error.strerror}") from error
        for entry in entries:
            name, dot, suffix = entry.name.rpartition(".")
            if dot + suffix.lower() in suffixes and entry.is_file():
                (self.twins if name in self.names else self.names)[name] = entry.name

    def find(self, name: str) -> str:
        if name not in self.names:
            raise UserError(f"{self.folder}: has no file for {name!r}, which {self.listing} lists")
        if name in self.twins:
            raise UserError(
                f"{self.folder}: {name!r} could be {self.names[name]} or {self.twins[name]}"
            )
        return f"{self.folder}/{self.names[name]}"


def _parse(path: str) -> ET.Element:
    root = read_xml(path, ANNOTATION_MIB)
    if root.tag.lower() != "annotation":
        raise UserError(f"{path}: not a VOC annotation: it holds <{root.tag}>")
    return root


def _read_objects(root: ET.Element, path: str, image: str, turn: bool) -> Iterator[Entry | Problem]:
    """With `turn`, CVAT's rotation of a box counts; otherwise its corners are as written."""
    boxes, errors, mended = [], list[Entry | Problem](), Counter[str]()
    for number, item in enumerate(root.findall("object"), 1):
        try:
            boxes.append(_read_object(item, turn, mended))
        except ValueError as error:
            errors.append(Problem(ERROR, path, f"object {number}: {error}"))
    width = height = 0.0
    if (size := root.find("size")) is not None:
        width, height = to_number(size.findtext("width")), to_number(size.findtext("height"))
    yield from errors or [Entry(image, path, boxes, (width, height))]
    yield from counted(mended, path)


def _read_object(item: ET.Element, turn: bool, mended: Counter[str]) -> Box:
    if not (kind := item.findtext("name", "").strip()):
        raise ValueError("it has no <name>")
    difficult = to_flag(item.findtext("difficult"), mended)
    if (box := item.find("bndbox")) is None:
        if (polygon := item.find("polygon")) is None:
            raise ValueError("it has no <bndbox>")
        mended[POLYGONS] += 1
        # Roboflow writes <x1>, <y1> and so on, and LabelMe <pt> with <x> and <y>.
        points = [point.text for point in polygon.iter() if re.fullmatch(r"[xy]\d*", point.tag)]
        return kind, difficult, around(to_numbers(points))
    corners = [_read_number(box, tag) for tag in _CORNERS]
    for axis in (0, 1):
        low, high = corners[axis], corners[axis + 2]
        # Single-DGOD has -1 for some coordinates. Such a box is empty, not broken.
        if 0 <= high < low:
            raise ValueError(f"{_CORNERS[axis + 2]} {high:g} is less than {_CORNERS[axis]} {low:g}")
        corners[axis + 2] = max(low, high)
    for extras in item.findall("attributes") if turn else ():
        if abs(angle := to_number(extras.findtext("attribute[name='rotation']/value"))) > 0:
            mended[TURNED] += 1
            corners = around_turned(corners, angle)
    return kind, difficult, corners


def _read_number(box: ET.Element, tag: str) -> float:
    text = box.findtext(tag)
    if text is None:
        raise ValueError(f"it has no <{tag}>")
    if math.isnan(value := to_number(text)):
        raise ValueError(f"<{tag}> is {text.strip()!r:.40}, not a number of pixels")
    return value
