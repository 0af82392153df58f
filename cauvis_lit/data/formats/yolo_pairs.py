"""Pairs YOLO label files with their images. An image without one is trained on as background."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from urllib.parse import unquote

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.class_names import fold
from cauvis_lit.data.formats.parsing import read_opening
from cauvis_lit.data.formats.tree import (
    ORPHANS,
    Missing,
    Tree,
    folder_role,
    parent,
    place,
    stem,
    without_image_suffix,
)
from cauvis_lit.data.formats.yolo_labels import is_label_file
from cauvis_lit.data.formats.yolo_names import NAMES_FILE

# Texts elsewhere with the names of images are more often detections.
_LABEL_FOLDER = re.compile("label|annot|obj_.*_data", re.I)
_UPLOAD_PREFIX = re.compile(r"^([0-9a-f]{8}(-|__))+")  # Label Studio adds it to a file's name.
_SHAPES = re.compile(rb'<object\b|"(label|points|bbox)"')  # Not in a file of a camera's settings.

_Words = tuple[str, ...]


class LabelFiles:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.of_image: defaultdict[str, list[str]] = defaultdict(list)
        self.unpaired: dict[str, ValueError] = {}
        files = [file for file in tree.files(".txt") if not NAMES_FILE.fullmatch(file)]
        for file in files:
            try:
                image = tree.image_of(file, search=bool(_LABEL_FOLDER.search(parent(file))))
                self.of_image[image].append(file)
            except ValueError as error:
                self.unpaired[file] = error
        self._homes = {parent(some[0]) for some in self.of_image.values()}
        missing = (file for file, error in self.unpaired.items() if isinstance(error, Missing))
        self._orphans = [file for file in missing if is_label_file(tree.path(file))]
        if self._orphans:
            self._pair_respelt()

    def problems(self) -> Iterator[Problem]:
        for file, error in self.unpaired.items():
            if not isinstance(error, Missing):
                yield Problem(ERROR, self.tree.path(file), str(error))
        yield from (Problem(ORPHANS, self.tree.path(f)) for f in self._orphans if self._is_meant(f))

    def resembling(self, image: str) -> str | None:
        """An unused label file that may be this image's, by its name."""
        whole, parts = self._doubts
        words, role = _words(image), folder_role(image)
        files = chain(parts.get(words, ()), *(whole.get(part, ()) for part in _parts(words)))
        return next((f for f in files if not role or folder_role(f) in (None, role)), None)

    def _is_meant(self, file: str) -> bool:
        folder = parent(file)
        return bool(folder in self._homes or _LABEL_FOLDER.search(folder) or folder_role(file))

    def _pair_respelt(self) -> None:
        """Pair a label and an image without one whose names have the same words and numbers."""
        tree, by_words = self.tree, defaultdict[_Words, list[str]](list)
        for image in (image for image in tree.images if image not in self.of_image):
            by_words[_words(image)].append(image)
            by_words["uploaded", *_words(image, _UPLOAD_PREFIX)].append(image)
        places = {parent(place(image)) for image in tree.images}
        # Beside a file of class names, labels may be in a folder of any name if no others are.
        others = tree.files(".txt", ".names", ".yaml", ".yml")
        anywhere = (
            not self.of_image
            and not tree.files(".xml", ".json")
            and any(NAMES_FILE.fullmatch(file) or file.endswith("ml") for file in others)
        )
        for file in self._orphans if anywhere else filter(self._is_meant, self._orphans):
            home, role = parent(place(file)), folder_role(file)
            keys = _words(file), _words(file, _UPLOAD_PREFIX), ("uploaded", *_words(file))
            images = [
                image
                for image in next(filter(None, map(by_words.get, keys)), [])[:32]
                if (parent(place(image)) == home or home not in places)
                and (not role or folder_role(image) in (None, role))
            ]
            if len(images) == 1:
                self.of_image[images[0]].append(file)
                del self.unpaired[file]
        self._orphans = [file for file in self._orphans if file in self.unpaired]

    @cached_property
    def _doubts(self) -> tuple[dict[_Words, list[str]], dict[_Words, list[str]]]:
        """Orphans by their words and by parts of them, with the other formats' label files."""
        whole, parts = defaultdict[_Words, list[str]](list), defaultdict[_Words, list[str]](list)
        for file in self._orphans:
            whole[_words(file)].append(file)
            whole[_numbers(_words(file))].append(file)
            for part in _parts(_words(file)):
                parts[part].append(file)
        for file in filter(self.tree.has_image, self.tree.files(".xml", ".json")):
            if _SHAPES.search(read_opening(self.tree.path(file), 2**14)):
                parts[_words(file)].append(file)
        return whole, parts


def _words(file: str, prefix: re.Pattern[str] | None = None) -> _Words:
    """The words and numbers of a file's name, without separators and leading zeros."""
    name = fold(unquote(stem(file[len(parent(file)) :]))).strip()
    name = without_image_suffix(name.removesuffix(".txt"))
    words = re.findall(r"\d+|[^\W\d_]+", prefix.sub("", name) if prefix else name)
    return tuple(word.lstrip("0") or "0" for word in words)


def _numbers(words: _Words) -> _Words:
    return ("numbers", *numbers) if (numbers := [x for x in words if x.isdigit()]) else words


def _parts(words: _Words) -> list[_Words]:
    """Its beginnings and endings, and its numbers alone."""
    cuts = range(len(words))
    return [*(words[n:] for n in cuts), *(words[:n] for n in cuts[1:]), _numbers(words)]
