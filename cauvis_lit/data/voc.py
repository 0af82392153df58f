"""Pascal VOC folders: `Annotations`, `JPEGImages` and lists in `ImageSets/Main`."""

import math
import os
import xml.etree.ElementTree as ET
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from cauvis_lit.data.images import IMAGE_SUFFIXES
from cauvis_lit.data.split import Reader, Split
from cauvis_lit.errors import UserError
from cauvis_lit.files import read_bytes
from cauvis_lit.structures import TrueBoxes

_ANNOTATION_MIB, _LIST_MIB = 16, 256
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"": False, "0": False, "false": False, "1": True, "true": True}


class VOC(Reader):
    """Any VOC folders, with the coordinates taken as written.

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
    names = _read_listing(listing)
    folder = listing.absolute().parent.parent.parent
    images = _Files(folder / "JPEGImages", IMAGE_SUFFIXES, listing)
    annotations = _Files(folder / "Annotations", {".xml"}, listing)
    label_of = {name.casefold(): label for label, name in enumerate(classes)}
    files, rows, other_classes = [], array("d"), Counter[str]()
    for index, name in enumerate(names):
        files.append(images.find(name))
        for kind, difficult, box in _read_objects(f"{annotations.folder}/{annotations.find(name)}"):
            if (label := label_of.get(kind.casefold())) is None:
                other_classes[kind] += 1
            else:
                rows.extend((index, label, difficult, *box))
    if other_classes and not rows:
        raise UserError(
            f"{annotations.folder}: no box is of a class in data.classes ({', '.join(classes)}); "
            f"the files name {', '.join(name for name, _ in other_classes.most_common(10))}"
        )
    table = np.frombuffer(rows).reshape(-1, 7)
    owners, labels, hard = table[:, :3].T.astype(np.int64, order="C")
    truth = TrueBoxes(owners, table[:, 3:].astype(np.float32), labels, hard.astype(bool))
    return Split(images.folder, np.array(files), truth, other_classes)


def _read_listing(path: Path) -> list[str]:
    try:
        lines = read_bytes(path, _LIST_MIB).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    names = [line.strip() for line in lines if line.strip()]
    if not names:
        raise UserError(f"{path}: lists no images")
    return names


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
            stem, dot, suffix = entry.name.rpartition(".")
            if dot + suffix.lower() in suffixes and entry.is_file():
                (self.twins if stem in self.names else self.names)[stem] = entry.name

    def find(self, stem: str) -> str:
        if stem not in self.names:
            raise UserError(f"{self.folder}: has no file for {stem!r}, which {self.listing} lists")
        if stem in self.twins:
            raise UserError(
                f"{self.folder}: {stem!r} could be {self.names[stem]} or {self.twins[stem]}"
            )
        return self.names[stem]


def _read_objects(path: str) -> Iterator[tuple[str, bool, list[float]]]:
    """Each object's class, whether it is difficult, and its corners. `size` is often wrong."""
    try:
        root = ET.fromstring(read_bytes(path, _ANNOTATION_MIB).lstrip())
    except (ET.ParseError, LookupError, ValueError) as error:  # The last two: its encoding.
        raise UserError(f"{path}: broken XML: {error}") from error
    if root.tag.lower() != "annotation":
        raise UserError(f"{path}: not a VOC annotation: it holds <{root.tag}>")
    for number, item in enumerate(root.findall("object"), 1):
        try:
            yield _read_object(item)
        except ValueError as error:
            raise UserError(f"{path}: object {number}: {error}") from error


def _read_object(item: ET.Element) -> tuple[str, bool, list[float]]:
    kind, box = item.findtext("name", "").strip(), item.find("bndbox")
    if not kind or box is None:
        raise ValueError(f"it has no <{'bndbox' if kind else 'name'}>")
    flag = item.findtext("difficult", "").strip().lower()
    if flag not in _FLAGS:
        raise ValueError(f"<difficult> is {flag!r}, not 0 or 1")
    corners = [_read_number(box, tag) for tag in _CORNERS]
    for axis in (0, 1):
        low, high = corners[axis], corners[axis + 2]
        # Single-DGOD has -1 for some coordinates. Such a box is empty, not broken.
        if 0 <= high < low:
            raise ValueError(f"{_CORNERS[axis + 2]} {high:g} is less than {_CORNERS[axis]} {low:g}")
        corners[axis + 2] = max(low, high)
    return kind, _FLAGS[flag], corners


def _read_number(box: ET.Element, tag: str) -> float:
    text = box.findtext(tag)
    if text is None:
        raise ValueError(f"it has no <{tag}>")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not abs(value) < 1e7:
        raise ValueError(f"<{tag}> is {text.strip()!r}, not a number of pixels")
    return value
