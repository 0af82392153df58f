"""The `VOC` and `SingleDGOD` readers. They clean nothing, so as to keep published protocols."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from cauvis_lit.data.class_names import require_a_class
from cauvis_lit.data.formats import parsing, voc
from cauvis_lit.data.formats.labels import Entry, Labels, RawSplit
from cauvis_lit.data.images import IMAGE_SUFFIXES
from cauvis_lit.data.split import Reader, Split
from cauvis_lit.errors import UserError

# Copies of Single-DGOD differ in case, in - and _, and in how many of these folders they nest.
_FOLDERS = {
    "day_clear": ("Daytime_Sunny", "daytime_clear"),
    "day_foggy": ("Daytime-Foggy",),
    "dusk_rainy": ("Dusk-rainy",),
    "night_rainy": ("Night_rainy",),
    "night_clear": ("Night-Sunny", "night_clear"),
}
_SOURCE = "day_clear"


class VOC(Reader):
    """Reads VOC folders by their lists, and takes the coordinates as written.

    Args:
        train: The list of training images, relative to `data.root`.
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


class SingleDGOD(Reader):
    """Reads Single-DGOD as its authors do: each coordinate is truncated, then lowered by 1.

    Args:
        unseen: The domains to score besides `day_clear`.
    """

    advice = (
        "Download Single-DGOD by the link at https://github.com/AmingWu/Single-DGOD and unpack "
        "its five domains there, or name its folder with --data.root DIR."
    )

    def __init__(
        self, unseen: Sequence[str] = ("day_foggy", "dusk_rainy", "night_rainy", "night_clear")
    ) -> None:
        if unknown := min(set(unseen) - set(_FOLDERS), default=None):
            raise UserError(f"data.reader.unseen: {unknown} is not one of {', '.join(_FOLDERS)}")
        self.unseen = unseen

    def domain_names(self) -> list[str]:
        return list(dict.fromkeys([_SOURCE, *self.unseen]))

    def read_training(self, root: Path, classes: Sequence[str]) -> Split:
        return _read_sdgod(root, _SOURCE, "train", classes)

    def read_domain(self, root: Path, classes: Sequence[str], name: str) -> Split:
        # Some unseen domains have a test.txt too, but the benchmark scores their train.txt.
        return _read_sdgod(root, name, "test" if name == _SOURCE else "train", classes)


def read_voc(listing: Path, classes: Sequence[str]) -> Split:
    """The images that FOLDER/ImageSets/Main/NAME.txt lists, with their boxes of these classes."""
    if not (names := parsing.read_lines(listing)):
        raise UserError(f"{listing}: lists no images")
    folder, raw = listing.absolute().parent.parent.parent, RawSplit(listing.stem, str(listing))
    find_image = _finder(folder / "JPEGImages", IMAGE_SUFFIXES, listing)
    find_annotation = _finder(folder / "Annotations", {".xml"}, listing)
    for name in names:
        with raw.reading(raw.source):
            image, path = find_image(name), find_annotation(name)
            with raw.reading(path) as notes:
                raw.entries.append(
                    Entry(image, path, voc.read_boxes(voc.parse(path), notes, False))
                )
    labels = Labels.of(raw)
    split = labels.split(classes, folder / "JPEGImages")
    require_a_class(folder / "Annotations", labels.names, classes)
    return split


def _finder(folder: Path, suffixes: Collection[str], listing: Path) -> Callable[[str], str]:
    """Finds files by their stems in one listing, as a call for each is slow over a network."""
    by_stem = defaultdict[str, list[str]](list)
    try:
        for entry in list(os.scandir(folder)):
            name, dot, suffix = entry.name.rpartition(".")
            if dot + suffix.lower() in suffixes and entry.is_file():
                by_stem[name].append(entry.name)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}") from error

    def find(name: str) -> str:
        if not (files := by_stem[name]):
            raise UserError(f"{folder}: has no file for {name!r}, which {listing} lists")
        if len(files) > 1:
            raise UserError(f"{folder}: {name!r} could be {files[0]} or {files[1]}")
        return f"{folder}/{files[0]}"

    return find


def _read_sdgod(root: Path, domain: str, listing: str, classes: Sequence[str]) -> Split:
    names = {_plain(name) for name in _FOLDERS[domain]}
    found = list({path.resolve(): path for path in _voc_folders(root, names, depth=0)}.values())
    if not found:
        raise UserError(
            f"{root}: the domain {domain} is missing: no folder named "
            f"{' or '.join(_FOLDERS[domain])} holds Annotations. "
            "Data other than Single-DGOD is read with --data.reader AnyFormat."
        )
    if len(found) > 1:
        raise UserError(f"{root}: the domain {domain} could be {found[0]} or {found[1]}")
    split = read_voc(found[0] / "ImageSets" / "Main" / f"{listing}.txt", classes)
    split.truth.boxes[:] = np.trunc(split.truth.boxes) - 1
    return split


def _voc_folders(parent: Path, names: set[str], depth: int) -> Iterator[Path]:
    for folder in sorted(parent.iterdir()):
        if _plain(folder.name) in names and folder.is_dir():
            if (folder / "Annotations").is_dir():
                yield folder
            elif depth < 3:
                yield from _voc_folders(folder, names | {"voc2007"}, depth + 1)


def _plain(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())
