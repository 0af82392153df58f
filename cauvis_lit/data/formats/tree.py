"""Lists an export's files once, and finds the image that a label refers to."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from cauvis_lit.data.checks.problems import Problem
from cauvis_lit.data.formats import paths
from cauvis_lit.data.formats.labels import NotFound
from cauvis_lit.data.formats.paths import endings, folder_role, key_of, parent, stem
from cauvis_lit.data.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from cauvis_lit.errors import UserError
from cauvis_lit.utils.outputs import outputs_in

_MAX_FILES = 5_000_000
MAX_NAMESAKES = 32  # More images of one name count as ambiguous, without a slow look at each.
_COMMON_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_NOT_DATA = {"__MACOSX", "@eaDir", "SegmentationClass", "SegmentationObject"}
# Where Ultralytics and YOLOv5 save detections, which look just like labels.
_YOLO_RUNS = re.compile(r"(.*/)?runs/(detect|segment|pose|obb|classify|[^/]+/exp\d*)/")


class Tree:
    """Files are named relative to the root, and `path` gives their full paths."""

    def __init__(self, root: Path, skipped: Collection[Path] = ()) -> None:
        self.root, self._prefix = root, f"{root}/"
        self.problems: list[Problem] = []  # Those that belong to no split.
        self.lists_read: set[str] = set()  # The split lists that a format has read itself.
        self._by_suffix = defaultdict[str, list[str]](list)
        self._count, self._outputs = 0, set[str]()
        self._walk("", {root.resolve(), *(folder.resolve() for folder in skipped)})
        common = set(map(stem, self.files(*_COMMON_SUFFIXES)))
        # These may be depth maps, or copies for the web.
        extra = {x for x in self.files(*IMAGE_SUFFIXES - _COMMON_SUFFIXES) if stem(x) in common}
        self.report("images with the name of one in a more usual format, left out", *sorted(extra))
        self.report("images of an unsupported format, left out", *self.files(*UNSUPPORTED_SUFFIXES))
        self.images = [file for file in self.files(*IMAGE_SUFFIXES) if file not in extra]
        self.roles = set(map(folder_role, self.images))
        self._by_key = defaultdict[str, list[str]](list)
        for image in self.images:
            self._by_key[key_of(stem(image))].append(image)
        self.folder_keys = set(map(parent, self._by_key))  # Of the folders that hold images.

    def files(self, *suffixes: str) -> list[str]:
        return sorted(file for suffix in suffixes for file in self._by_suffix[suffix])

    def path(self, file: str) -> str:
        return self._prefix + file

    def report(self, kind: str, *files: str) -> None:
        self.problems += (Problem(kind, self.path(file)) for file in files)

    def remark(self, file: str, text: str) -> None:
        self.problems.append(Problem.remark(self.path(file) if file else self.root, text))

    def paired_with(self, label: str) -> list[str] | None:
        """The images that have a label file's key. Its name may be a.txt or a.jpg.txt."""
        key = key_of(stem(label))
        return self._by_key.get(key) or self._by_key.get(paths.without_image_suffix(key))

    def image_of(self, label: str, search: bool = True, stated: str | None = None) -> str:
        """The image of a label file, by the file's own name or else by the name that it states.

        The own name comes first, because a stated one goes stale when files are renamed. With
        `search`, labels whose folder has no images beside it may have theirs anywhere.
        """
        name, role = stem(label), folder_role(label)
        try:
            if found := self.paired_with(label):
                return _only(found, name)
            if search and parent(key_of(name)) not in self.folder_keys:
                image = self.find_image(name, [], role)
                if not role or folder_role(image) in (None, role):
                    return image
            raise NotFound(f"there is no image {paths.basename(name)!r}")
        except ValueError:
            if stated is not None:
                with suppress(ValueError):
                    image = self.find_image(stated.strip(), [parent(label)], role)
                    if key_of(stem(image) + label.removeprefix(name)) not in self._label_keys:
                        return image  # It has no label file of its own.
            raise

    def find_image(self, reference: str, folders: Sequence[str], role: str | None) -> str:
        """The image that shares the longest ending with a path, which may be another computer's.

        The given folders are searched first. If this role has a folder, those of other roles are
        not searched, because `train` and `val` often hold different images of one name.
        """
        for path in dict.fromkeys([reference, unquote(reference).replace("?d=", "/")]):
            path = path.replace("\\", "/")
            ends = endings(key_of(paths.without_image_suffix(path)))
            for end in ends:
                for folder in folders:
                    if found := self._by_key.get(key_of(folder + end)):
                        return _only(found, path)
            for end in ends:
                found = self._by_ending.get(end, [])
                if role and role in self.roles and len(found) < MAX_NAMESAKES:
                    own = [image for image in found if folder_role(image) == role]
                    found = own or [image for image in found if not folder_role(image)]
                if found:
                    return _only(found, path)
        raise NotFound(f"there is no image {reference!r:.200}")

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index = defaultdict[str, list[str]](list)
        for key, images in self._by_key.items():
            for end in endings(key):
                index[end] += images
        return index

    @cached_property
    def _label_keys(self) -> set[str]:
        return set(map(key_of, self.files(".xml", ".json")))

    def _walk(self, folder: str, barred: set[Path]) -> None:
        """Links are followed, except into a barred folder, such as one above this."""
        if _YOLO_RUNS.fullmatch(folder):
            self.remark(folder, "skipped, as it holds a YOLO model's runs and no ground truth")
            return
        if folder.endswith("compiled/") and Path(self.path(folder)).with_name(".lock").exists():
            return  # This is a run's cache, which changes while it is listed.
        self._outputs.update(folder + name for name in outputs_in(self.root / folder))
        try:
            with os.scandir(self.path(folder)) as listing:
                entries = [e for e in listing if e.name[0] != "." and e.name not in _NOT_DATA]
            self._count += len(entries)
            if self._count > _MAX_FILES or folder.count("/") > paths.MAX_DEPTH:
                limits = f"{_MAX_FILES:,} files or {paths.MAX_DEPTH} levels"
                raise UserError(f"{self.root}: over the limit of {limits}")
            for entry in entries:
                file, dot = folder + entry.name, entry.name.rfind(".")
                suffix = entry.name[dot:].lower() if dot > 0 else ""
                if entry.is_dir():
                    if (real := Path(entry.path).resolve()) not in barred:
                        self._walk(f"{file}/", barred | {real})
                elif file in self._outputs:
                    if suffix in IMAGE_SUFFIXES:
                        self.report("pictures that cauvis-lit wrote, left out", file)
                elif entry.is_file() or entry.is_symlink():  # A broken link gets its error later.
                    self._by_suffix[suffix].append(file)
        except OSError as error:
            raise UserError(f"{error.filename}: {error.strerror}") from error


def _only(images: list[str], wanted: str) -> str:
    """The only image or, of several, the one whose path is spelt exactly as wanted."""
    if len(images) == 1:
        return images[0]
    for end in (f"/{end}" for end in endings(wanted) if len(images) < MAX_NAMESAKES):
        exact = [x for x in images if f"/{x}".endswith(end) or f"/{stem(x)}".endswith(end)]
        if len(exact) == 1:
            return exact[0]
    raise ValueError(f"{wanted!r:.200} could be {images[0]} or {images[1]}")
