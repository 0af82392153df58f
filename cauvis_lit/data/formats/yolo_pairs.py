"""Pairs YOLO label files with their images. An image without one is trained on as background."""

import re
from collections import defaultdict
from functools import cached_property
from itertools import chain
from urllib.parse import unquote

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.class_names import fold
from cauvis_lit.data.formats import parsing, paths
from cauvis_lit.data.formats.labels import ORPHANS, NotFound
from cauvis_lit.data.formats.paths import folder_role, key_of, parent
from cauvis_lit.data.formats.tree import MAX_NAMESAKES, Tree
from cauvis_lit.data.formats.yolo_labels import is_label_file
from cauvis_lit.data.formats.yolo_names import NAMES_FILE

# In other folders, text files with the names of images are more often detections than labels.
_LABEL_FOLDER = re.compile("label|annot|obj_.*_data", re.I)
_UPLOAD_PREFIX = re.compile(r"^([0-9a-f]{8}(-|__))+")  # Label Studio adds it to a file's name.
_SHAPES = re.compile(rb'<object\b|"(label|points|bbox)"')  # A file of camera settings has none.

_Words = tuple[str, ...]


class LabelFiles:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.of_image = defaultdict[str, list[str]](list)
        self.unpaired, self._ambiguous = list[str](), list[Problem]()
        for file in (file for file in tree.files(".txt") if not NAMES_FILE.fullmatch(file)):
            try:
                image = tree.image_of(file, search=bool(_LABEL_FOLDER.search(parent(file))))
                self.of_image[image].append(file)
            except NotFound:
                self.unpaired.append(file)
            except ValueError as error:
                self._ambiguous.append(Problem(ERROR, tree.path(file), str(error)))
        self._folders = self.folders()
        self._orphans = [file for file in self.unpaired if is_label_file(tree.path(file))]
        if self._orphans:
            self._pair_by_words()

    def folders(self) -> set[str]:
        return {parent(file) for files in self.of_image.values() for file in files}

    def report(self) -> None:
        self.tree.problems += self._ambiguous
        self.tree.report(ORPHANS, *filter(self._is_among_labels, self._orphans))

    def resembling(self, image: str) -> str | None:
        """An unused label file that may be this image's, judging by its name."""
        by_name, by_part = self._unused
        words = _words(image)
        files = chain(by_part.get(words, ()), *(by_name.get(part, ()) for part in _parts(words)))
        return next((file for file in files if _may_share_split(image, file)), None)

    def _is_among_labels(self, file: str) -> bool:
        folder = parent(file)
        return bool(folder in self._folders or _LABEL_FOLDER.search(folder) or folder_role(file))

    def _pair_by_words(self) -> None:
        """Pairs an orphan with an unlabelled image whose name has the same words and numbers."""
        tree, by_words = self.tree, defaultdict[_Words, list[str]](list)
        for image in (image for image in tree.images if image not in self.of_image):
            by_words[_words(image)].append(image)
            by_words["uploaded", *_words(image, without_prefix=True)].append(image)
        # If a file names classes and there are no other labels, any folder may hold the labels.
        texts = tree.files(".txt", ".names")
        has_classes = tree.files(".yaml", ".yml") or any(map(NAMES_FILE.fullmatch, texts))
        anywhere = has_classes and not self.of_image and not tree.files(".xml", ".json")
        paired = set()
        for file in self._orphans if anywhere else filter(self._is_among_labels, self._orphans):
            folder = parent(key_of(file))
            keys = _words(file), _words(file, without_prefix=True), ("uploaded", *_words(file))
            images = next(filter(None, map(by_words.get, keys)), [])[:MAX_NAMESAKES]
            if folder in tree.folder_keys:
                images = [image for image in images if parent(key_of(image)) == folder]
            if len(images := [x for x in images if _may_share_split(file, x)]) == 1:
                self.of_image[images[0]].append(file)
                paired.add(file)
        self._orphans = [file for file in self._orphans if file not in paired]

    @cached_property
    def _unused(self) -> tuple[dict[_Words, list[str]], ...]:
        """Orphans and other formats' label files, by their names and by parts of their names."""
        by_name, by_part = (defaultdict[_Words, list[str]](list) for _ in range(2))
        for file in self._orphans:
            by_name[words := _words(file)].append(file)
            by_name[_numbers(words)].append(file)
            for part in _parts(words):
                by_part[part].append(file)
        for file in filter(self.tree.paired_with, self.tree.files(".xml", ".json")):
            if _SHAPES.search(parsing.read_head(self.tree.path(file), 2**14)):
                by_part[_words(file)].append(file)
        return by_name, by_part


def _may_share_split(file: str, other: str) -> bool:
    return not folder_role(file) or folder_role(other) in (None, folder_role(file))


def _words(file: str, without_prefix: bool = False) -> _Words:
    """The words and numbers of a file's name, without separators and leading zeros."""
    name = fold(unquote(paths.basename(paths.stem(file)))).strip()
    name = paths.without_image_suffix(name.removesuffix(".txt"))
    words = re.findall(r"\d+|[^\W\d_]+", _UPLOAD_PREFIX.sub("", name) if without_prefix else name)
    return tuple(word.lstrip("0") or "0" for word in words)


def _numbers(words: _Words) -> _Words:
    return ("numbers", *numbers) if (numbers := [x for x in words if x.isdigit()]) else words


def _parts(words: _Words) -> list[_Words]:
    """A name's beginnings and endings, and its numbers alone."""
    cuts = range(len(words))
    return [*(words[n:] for n in cuts), *(words[:n] for n in cuts[1:]), _numbers(words)]
