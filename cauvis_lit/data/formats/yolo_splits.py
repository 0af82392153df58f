"""Finds the splits that a YOLO export declares in data.yaml, obj.data or lists such as val.txt."""

import posixpath
import re
from collections.abc import Iterator
from functools import partial

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.class_names import fold
from cauvis_lit.data.formats import parsing, paths
from cauvis_lit.data.formats.labels import RawSplit
from cauvis_lit.data.formats.paths import ancestors, basename, parent, role_of, stem
from cauvis_lit.data.formats.split_lists import TEXT_SUFFIXES, read_list
from cauvis_lit.data.formats.tree import Tree
from cauvis_lit.data.formats.yolo_names import ClassFile
from cauvis_lit.data.formats.yolo_pairs import LabelFiles

_DARKNET_SETTING = re.compile(r"""^[ \t]*(\w+)[ \t]*=[ \t"']*(.*[^\s"'])""", re.M)
_Declaration = tuple[str, str, list[str]]  # A split's name, the declaring file, and its paths.


class DeclaredSplits:
    def __init__(self, tree: Tree, files: LabelFiles, yamls: list[ClassFile]) -> None:
        self.tree, self._files = tree, files
        self.found: list[tuple[RawSplit, list[str]]] = []  # Each split, unread, with its images.
        self.roles = set[str | None]()  # Of all the declared splits, even absent ones.
        self.in_training_folders = set[str]()  # The images that training names only by folder.
        self._lists = {fold(file): file for file in tree.files(*TEXT_SUFFIXES)}
        self._folders = {folder: fold(folder) for folder in set(map(parent, tree.images))}
        self._moved: dict[tuple[str, str], str] = {}  # The start that a file's paths have lost.
        in_yaml = [declaration for file in yamls for declaration in self._in_yaml(file)]
        for name, file, values in in_yaml or self._in_lists():
            # If the main splits were not found, another key may name the folder of them all.
            if role_of(name) or self.found or not any(self.roles):
                self._add(RawSplit(name, tree.path(file)), file, values)

    def _add(self, split: RawSplit, file: str, values: list[str]) -> None:
        self.roles.add(role := role_of(split.name))
        found = {value: self._images(split, file, value) for value in values}
        images = [image for group in found.values() for image in group]
        if has_labels := any(image in self._files.of_image for image in images):
            self.found.append((split, images))
        for value in values:
            is_split = has_labels or role or re.search(r"images\b|\.txt$", value)
            if is_split and not (has_labels and found[value]):
                state = "has no labels" if found[value] else "is absent"
                self.tree.remark(file, f"it names the split {split.name} ({value}), which {state}")

    def _in_yaml(self, yaml: ClassFile) -> Iterator[_Declaration]:
        content = {str(key): value for key, value in yaml.content.items()}
        # Training comes first, because `_images` expects the other paths to have moved alike.
        for key in sorted(content, key=lambda key: (role_of(key) != "train", not role_of(key))):
            given = content[key] if isinstance(content[key], list) else [content[key]]
            values = [x for x in given if isinstance(x, str) and x not in ("", "null", "~")]
            is_path = role_of(key) or any(re.search(r"[/\\]|\.txt$", x) for x in values)
            if values and is_path and key not in ("path", "names", "download"):
                self.tree.lists_read.add(self.tree.path(yaml.file))
                base = str(content.get("path", ""))
                yield parent(yaml.file) + key, yaml.file, [_join(base, x) for x in values]

    def _in_lists(self) -> list[_Declaration]:
        """The lists that obj.data names, and lists of images that are named like another split."""
        lists, label_folders = set(self._in_darknet_files()), self._files.folders()
        roles = {None, *(role_of(name) for _, name in lists)}
        for file in set(self._files.unpaired) - {file for file, _ in lists}:
            in_cvat = f"{parent(file)}obj_{basename(stem(file))}_data/" in label_folders
            if in_cvat or not (role_of(basename(file)) in roles or parent(file) in label_folders):
                lines = parsing.read_lines(self.tree.path(file))
                if not lines or paths.without_image_suffix(lines[0]) != lines[0]:
                    lists.add((file, stem(file)))
        return [(name, file, [basename(file)]) for file, name in sorted(lists)]

    def _in_darknet_files(self) -> Iterator[tuple[str, str]]:
        """The list and the split's name, for each line such as `valid = data/b.txt`."""
        for file in self.tree.files(".data"):
            text = parsing.read_head(self.tree.path(file), 2**14).decode("utf-8-sig", "ignore")
            for key, value in _DARKNET_SETTING.findall(text.replace("\r", "\n")):
                ends = paths.endings(fold(_join("", value))) if role_of(key) else []
                places = (fold(folder) + end for end in ends for folder in ancestors(file))
                if listing := next(filter(None, map(self._lists.get, places)), None):
                    # Darknet has no test split, so test.txt is often given as `valid`.
                    own = basename(stem(listing))
                    name = own if role_of(own) in (role_of(key), "trainval", "test") else key
                    yield listing, parent(listing) + name
                elif ends:
                    self.tree.remark(file, f"it names the split {key} ({value}), which is absent")

    def _images(self, split: RawSplit, file: str, value: str) -> list[str]:
        """The images of a folder or a list, or the one image, that a path names."""
        tree, role = self.tree, role_of(split.name)
        listing, folders = self._locate(file, re.sub(r"^(\.\./)+", "", fold(value)))
        if listing:
            tree.lists_read.add(tree.path(listing))
            find = partial(tree.find_image, folders=[parent(listing), parent(file)], role=role)
            return read_list(split, tree.path(listing), find)
        if folders:
            images = [image for image in tree.images if parent(image) in folders]
            self.in_training_folders.update(images if role == "train" else ())
            return images
        try:
            return [tree.find_image(value, [parent(file)], role)]
        except ValueError as error:
            if paths.without_image_suffix(value) != value:
                split.problems.append(Problem(ERROR, split.source, str(error)))
            return []

    def _locate(self, file: str, path: str) -> tuple[str | None, set[str]]:
        """The list or the folders at the longest ending of the path that exists.

        All the paths of a file must have lost the same start. So beside images/train, an absent
        night/images/val is not taken for images/val.
        """
        disk = match[0] if (match := re.match(r"(\w:)?/[^/]*", path)) else ""
        # A bare `images` is the ending of every split's path, and says nothing about this one.
        ends = [end for end in paths.endings(path) if paths.key_of(f"{end}/") or not role_of(path)]
        for place, end in ((fold(above) + end, end) for above in ancestors(file) for end in ends):
            folders = {x for x, folded in self._folders.items() if folded.startswith(f"{place}/")}
            if folders or place in self._lists:
                lost = path.removesuffix(end)
                if lost in ("", self._moved.setdefault((file, disk), lost)):
                    return self._lists.get(place), folders
                break
        return None, set()


def _join(base: str, path: str) -> str:
    """Joins and normalises paths that may have been written on Windows."""
    base = "" if re.match(r"\w:", path) else base
    return posixpath.normpath(posixpath.join(base.replace("\\", "/"), path.replace("\\", "/")))
