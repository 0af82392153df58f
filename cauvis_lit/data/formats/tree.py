"""An export's files, from one listing: which split each is in, and which image a label means."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from cauvis_lit.data.checks.problems import Problem
from cauvis_lit.data.class_names import fold
from cauvis_lit.data.formats.labels import Entry
from cauvis_lit.data.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from cauvis_lit.errors import UserError
from cauvis_lit.utils.outputs import outputs_in

_MOST_FILES, _MOST_DEPTH = 5_000_000, 32
_MOST_ALIKE = 32  # More images of one name are ambiguous, without a slow look at each.
_KINDS = "images?|imgs?|jpegimages|labels?|annotations?|annots|xmls?"
_ROLES = (
    "(?P<trainval>train_?val)|(?P<train>train(ing)?)|(?P<val>val(id(ation)?)?)|(?P<test>test(ing)?)"
)
_ROLE_WORD = re.compile(f"(?<![a-z])(?:{_ROLES})(?:set)?(?![a-z])")
_ROLE_FOLDER = re.compile(rf"(?:(?:obj|{_KINDS})[-_ ])?(?:{_ROLES})[-_ ]?(?:\d*|data|set|{_KINDS})")
_USUAL = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_NOT_DATA = {"__MACOSX", "@eaDir", "SegmentationClass", "SegmentationObject"}
# Where Ultralytics and YOLOv5 save detections, which look just like labels.
_YOLO_RUNS = re.compile(r"(.*/)?runs/(detect|segment|pose|obb|classify|[^/]+/exp\d*)/")

ORPHANS = "label files without an image, left out"
UNLISTED = "label files in no split, left out"
REST = "unlisted"
"""The name of a part that holds the labelled images which no list or key names."""


class Part(NamedTuple):
    """A split that an export holds."""

    name: str
    source: str  # Its list, label file or folder.
    items: Iterator[Entry | Problem]  # Nothing is read until they are.


class Missing(ValueError):
    """No image has the name that a label gives."""


class Tree:
    """Paths are strings from the root, since 100,000 `Path` objects take seconds to make."""

    def __init__(self, root: Path, skipped: Collection[Path] = ()) -> None:
        self.root, self._prefix = root, f"{root}/"
        self._by_suffix: defaultdict[str, list[str]] = defaultdict(list)
        self._count, self._outputs = 0, set[str]()
        self.passed_over: list[Problem] = []
        self.lists_read: set[str] = set()  # The split lists that a format has read itself.
        self._walk("", {root.resolve(), *(folder.resolve() for folder in skipped)})
        self.images, usual = self.files(*_USUAL), set(map(stem, self.files(*_USUAL)))
        for file in self.files(*IMAGE_SUFFIXES - _USUAL):
            if stem(file) in usual:  # Such as a depth map, or a copy for the web.
                kind = "images with the name of one in a more usual format, left out"
                self.passed_over.append(Problem(kind, self.path(file)))
            else:
                self.images.append(file)
        self.images.sort()
        for file in self.files(*UNSUPPORTED_SUFFIXES):
            self.passed_over.append(
                Problem("images of an unsupported format, left out", self.path(file))
            )
        self._at: defaultdict[str, list[str]] = defaultdict(list)
        for image in self.images:
            self._at[place(stem(image))].append(image)
        self._image_places = {parent(key) for key in self._at}
        self.roles = set(map(folder_role, self.images))

    def files(self, *suffixes: str) -> list[str]:
        return sorted(file for suffix in suffixes for file in self._by_suffix[suffix])

    def path(self, file: str) -> str:
        return self._prefix + file

    def has_image(self, label: str) -> bool:
        """Whether an image of its name is at a label file's place."""
        return without_image_suffix(key := place(stem(label))) in self._at or key in self._at

    def image_named_by(self, label: str, stated: str) -> str:
        """By the label file's own name first, as a stated one goes stale when files are renamed."""
        try:
            return self.image_of(label)
        except ValueError:
            with suppress(ValueError):
                image = self.image(stated.strip(), [parent(label)], folder_role(label))
                if place(stem(image)) + label[label.rfind(".") :].lower() not in self._label_places:
                    return image
            raise

    def image_of(self, label: str, search: bool = True) -> str:
        """The image at a label file's place or, if no image is there at all, of its name."""
        key = place(name := stem(label))
        if found := self._at.get(key) or self._at.get(without_image_suffix(key)):
            return _only(found, name)
        if search and parent(key) not in self._image_places:
            image = self.image(name, [], role := folder_role(label))
            if not role or folder_role(image) in (None, role):
                return image
        raise Missing(f"there is no image {name.rpartition('/')[2]!r}")

    def image(self, reference: str, homes: Sequence[str], role: str | None) -> str:
        """The image that shares the longest end with a path, which may be another computer's.

        It is looked for in the homes first, and never in the folder of another role's split if
        this role has a folder: `train` and `val` often hold different images of one name.
        """
        for path in dict.fromkeys([reference, unquote(reference).replace("?d=", "/")]):
            path = path.replace("\\", "/")
            ends = endings(place(without_image_suffix(path)))
            for end in ends:
                for home in homes:
                    if found := self._at.get(place(home + end)):
                        return _only(found, path)
            for end in ends:
                found = self._by_ending.get(end, [])
                if role and role in self.roles and len(found) < _MOST_ALIKE:
                    own = [image for image in found if folder_role(image) == role]
                    found = own or [image for image in found if not folder_role(image)]
                if found:
                    return _only(found, path)
        raise Missing(f"there is no image {reference!r:.200}")

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index = defaultdict[str, list[str]](list)
        for key, images in self._at.items():
            for end in endings(key):
                index[end] += images
        return index

    @cached_property
    def _label_places(self) -> set[str]:
        return set(map(place, self.files(".xml", ".json")))

    def _walk(self, folder: str, barred: set[Path]) -> None:
        """Through links, but not into a folder that this one lies in."""
        if _YOLO_RUNS.fullmatch(folder):
            text = "skipped, as it holds a YOLO model's runs, and no true labels"
            self.passed_over.append(Problem.remark(self.path(folder), text))
            return
        if folder.endswith("compiled/") and Path(self.path(folder)).with_name(".lock").exists():
            return  # A run's cache, which changes while it is listed.
        self._outputs.update(folder + name for name in outputs_in(self.root / folder))
        try:
            with os.scandir(self.path(folder)) as listing:
                entries = [e for e in listing if e.name[0] != "." and e.name not in _NOT_DATA]
            self._count += len(entries)
            if self._count > _MOST_FILES or folder.count("/") > _MOST_DEPTH:
                raise UserError(
                    f"{self.root}: over the limit of {_MOST_FILES:,} files or {_MOST_DEPTH} levels"
                )
            for entry in entries:
                if entry.is_dir():
                    if (real := Path(entry.path).resolve()) not in barred:
                        self._walk(f"{folder}{entry.name}/", barred | {real})
                elif folder + entry.name in self._outputs:
                    if without_image_suffix(entry.name) != entry.name:
                        self.passed_over.append(Problem("our own pictures, left out", entry.path))
                elif entry.is_file() or entry.is_symlink():  # A broken link gets its error later.
                    suffix = (
                        entry.name[entry.name.rfind(".") :].lower() if "." in entry.name else ""
                    )
                    self._by_suffix[suffix].append(folder + entry.name)
        except OSError as error:
            raise UserError(f"{error.filename}: {error.strerror}") from error


def parent(file: str) -> str:
    """With its last slash, or empty."""
    return file[: file.rfind("/") + 1]


def stem(file: str) -> str:
    return file.rpartition(".")[0]


def without_image_suffix(name: str) -> str:
    return stem(name) if name[name.rfind(".") :].lower() in IMAGE_SUFFIXES else name


def place(file: str) -> str:
    """A path without its folders such as `images` and `labels`, so an image's is its label's."""
    folder = parent(file)
    return _folder_place(folder) + fold(file[len(folder) :])


def endings(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    names = path.split("/")[-_MOST_DEPTH:]
    return ["/".join(names[start:]) for start in range(len(names))]


@lru_cache(maxsize=1024)
def role_of(name: str) -> str | None:
    """`train`, `val`, `test` or `trainval`, by the last such word in a split's name."""
    words = list(_ROLE_WORD.finditer(name.lower()))
    return words[-1].lastgroup if words else None


@lru_cache(maxsize=1024)
def subset(folder: str) -> str:
    """The path up to its last folder that is named as a split, or nothing."""
    names = folder.split("/")
    while names and not _ROLE_FOLDER.fullmatch(names[-1].lower()):
        names.pop()
    return "/".join(names)


def folder_role(file: str) -> str | None:
    return role_of(subset(parent(file)))


def group_by_folder(files: Iterable[str]) -> dict[str, list[str]]:
    """The files of each split. Where no folder is named as a split, all are one."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for file in files:
        folder = parent(file)
        groups[_folder_place(f"{subset(folder) or folder}/").strip("/")].append(file)
    if any(map(subset, groups)):
        return groups
    return {"": sorted(file for group in groups.values() for file in group)} if groups else {}


@lru_cache(maxsize=1024)
def _folder_place(folder: str) -> str:
    names = fold(folder).split("/")
    return "".join(f"{name}/" for name in names if not re.fullmatch(rf"|\.|{_KINDS}", name))


def _only(images: list[str], wanted: str) -> str:
    """Of several, the one that is spelt just so."""
    for end in endings(wanted) if 1 < len(images) < _MOST_ALIKE else ():
        exact = [
            x for x in images if f"/{x}".endswith(f"/{end}") or f"/{stem(x)}".endswith(f"/{end}")
        ]
        if len(exact) == 1:
            return exact[0]
    if len(images) > 1:
        raise ValueError(f"{wanted!r:.200} could be {images[0]} or {images[1]}")
    return images[0]
