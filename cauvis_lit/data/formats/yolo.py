"""YOLO: a text file for each image, with class numbers and fractions of the image's size."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.class_names import fold
from cauvis_lit.data.formats.labels import Entry
from cauvis_lit.data.formats.parsing import read_lines
from cauvis_lit.data.formats.split_lists import read_list
from cauvis_lit.data.formats.tree import (
    REST,
    UNLISTED,
    Part,
    Tree,
    endings,
    folder_role,
    group_by_folder,
    parent,
    place,
    role_of,
    stem,
)
from cauvis_lit.data.formats.yolo_labels import have_keypoints, read_labels
from cauvis_lit.data.formats.yolo_names import Legends
from cauvis_lit.data.formats.yolo_pairs import LabelFiles
from cauvis_lit.data.images import IMAGE_SUFFIXES

_NO_SPLITS = {"path", "names", "download"}


def find_yolo(tree: Tree, problems: list[Problem]) -> list[Part]:
    files = LabelFiles(tree)
    return _Export(tree, files).parts(problems) if files.of_image else []


class _Export:
    def __init__(self, tree: Tree, files: LabelFiles) -> None:
        self.tree, self.files, self.labels = tree, files, files.of_image
        self.legends = Legends(tree)

    def parts(self, problems: list[Problem]) -> list[Part]:
        """The splits that a YAML file or lists name, or else those of the folders."""
        tree, parts, listed, named = self.tree, list[Part](), set[str](), set[str | None]()
        moved: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for name, source, values in self._named():
            if named - {None} and not parts and not role_of(name):
                continue  # With the splits astray, this may be the folder of them all.
            found = {
                value: list(self._images(value, source, name, moved[source])) for value in values
            }
            items = [item for some in found.values() for item in some]
            images = [item for item in items if isinstance(item, str)]
            if labelled := any(image in self.labels for image in images):
                listed.update(images)
                parts.append(Part(name, tree.path(source), self._read(items)))
            named.add(role_of(name))
            for value in values:
                meant = labelled or role_of(name) or re.search(r"images\b|\.txt$", value)
                if meant and not (labelled and found[value]):
                    state = "has no labels" if found[value] else "is absent"
                    text = f"it names the split {name} ({value}), which {state}, and is skipped"
                    problems.append(Problem.remark(tree.path(source), text))
        folders, parts_named = set(map(parent, self.labels)), bool(parts)
        rest = [image for image in tree.images if image not in listed and parent(image) in folders]
        for name, images in self._by_folder(rest).items():
            if not parts_named or role_of(name) not in {None, *named}:
                parts.append(Part(name, tree.path(parent(images[0])), self._read(images)))
            elif role_of(name) in (None, "train"):
                parts.append(Part(REST, str(tree.root), self._read(images)))
            else:
                files = (file for image in images for file in self.labels.get(image, ()))
                problems += (Problem(UNLISTED, tree.path(file)) for file in files)
        problems += self.files.problems()
        if not self.legends.all:
            text = "no data.yaml, classes.txt or obj.names names the classes, so their numbers do"
            problems.append(Problem.remark(tree.root, text))
        return parts

    def _by_folder(self, images: list[str]) -> dict[str, list[str]]:
        """Where all images share a folder, the folders of their labels may name the splits."""
        image_of = {self.labels[image][0]: image for image in images if image in self.labels}
        if any(map(folder_role, images)) or len(set(map(folder_role, image_of))) < 2:
            return group_by_folder(images)
        return {
            name: [image_of[x] for x in some] for name, some in group_by_folder(image_of).items()
        }

    def _named(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each split's name, the file that names it, and its folders or lists."""
        used = {legend.file for legend in map(self.legends.of, self._label_folders()) if legend}
        described = [
            legend for legend in self.legends.all if legend.file in used and legend.content
        ]
        described = described or self.legends.unnamed
        for file, content in ((legend.file, legend.content) for legend in described):
            # Training first, since `_images` expects the others to have moved as it has.
            for key in sorted(
                content, key=lambda k: (role_of(str(k)) != "train", not role_of(str(k)))
            ):
                given = content[key] if isinstance(content[key], list) else [content[key]]
                values = [x for x in given if isinstance(x, str) and x not in ("", "null", "~")]
                is_place = role_of(str(key)) or any(re.search(r"[/\\]|\.txt$", x) for x in values)
                if values and key not in _NO_SPLITS and is_place:
                    yield f"{parent(file)}{key}", file, [_under(content, x) for x in values]
        homes = self._label_folders()
        for file in [] if described else self.files.unpaired:
            name = file[len(parent(file)) :]
            in_cvat = f"{parent(file)}obj_{stem(name)}_data/" in homes
            if in_cvat or (role_of(name) and parent(file) not in homes):
                lines = read_lines(self.tree.path(file))
                if not lines or place(lines[0]).endswith(tuple(IMAGE_SUFFIXES)):
                    yield stem(file), file, [name]

    def _label_folders(self) -> set[str]:
        return {parent(file) for files in self.labels.values() for file in files}

    def _images(
        self, value: str, source: str, name: str, moved: dict[str, str]
    ) -> Iterator[str | Problem]:
        """Those of a folder or a list, by the longest end of its path that is there.

        `moved` keeps the start that the file's first path lost. A path that would lose another,
        as night/images/val would beside images/train, is of other data.
        """
        tree, home = self.tree, parent(source)
        path = re.sub(r"^(\.\./)+", "", fold(value))
        disk = match[0] if (match := re.match(r"(\w:)?/[^/]*", path)) else ""
        lists = {fold(file): file for file in self.files.unpaired}
        folders = {folder: fold(folder) for folder in set(map(parent, tree.images))}
        # A bare `images` is the end of every split's path, and says nothing about this one.
        for end in [end for end in endings(path) if place(f"{end}/") or not role_of(path)]:
            listing, start = lists.get(fold(home) + end), f"{fold(home)}{end}/"
            within = {key for key, text in folders.items() if text.startswith(start)}
            if listing or within:
                lost = path.removesuffix(end)
                if lost not in ("", moved.setdefault(disk, lost)):
                    return
                break
        yield from (image for image in tree.images if parent(image) in within)
        if listing:
            tree.lists_read.add(path := tree.path(listing))
            find = partial(tree.image, homes=[parent(listing), home], role=role_of(name))
            yield from read_list(path, read_lines(path), find)

    @cached_property
    def _has_keypoints(self) -> bool:
        """By a sample of the files, where no data.yaml says."""
        files = [self.tree.path(some[0]) for some in self.labels.values()]
        return have_keypoints(files[:: 1 + len(files) // 200])

    def _read(self, images: Iterable[str | Problem]) -> Iterator[Entry | Problem]:
        for image in images:
            if isinstance(image, Problem):
                yield image
                continue
            path, files = self.tree.path(image), self.labels.get(image)
            if not files and (doubt := self.files.resembling(image)):
                kind = "images left out, as a label file of a like name may be theirs"
                yield Problem(kind, path, f"{doubt}; an empty label file marks a background")
            elif not files:
                yield Problem("images without a label file, taken to have no objects", path)
                yield Entry(path, path, [])
            elif files[1:]:
                yield Problem(ERROR, path, f"its labels could be {files[0]} or {files[1]}")
            else:
                legend = self.legends.of(parent(files[0]))
                stated = next(
                    (x.content for x in (legend, *self.legends.unnamed) if x and x.content), {}
                )
                is_polygons = stated.get("task") in ("segment", "obb")
                keypoints = "kpt_shape" in stated or (not is_polygons and self._has_keypoints)
                yield from read_labels(self.tree.path(files[0]), path, legend, keypoints)


def _under(content: dict[str, Any], value: str) -> str:
    """A split's path, which starts from the YAML file's `path` unless it is absolute."""
    base = "" if re.match(r"\w:", value) else str(content.get("path", ""))
    return posixpath.normpath(posixpath.join(base, value.replace("\\", "/")).replace("\\", "/"))
