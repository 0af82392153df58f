"""YOLO: a text file for each image, with class ids and fractions of the image's size."""

from collections import defaultdict
from contextlib import suppress
from functools import cached_property

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.formats import parsing, yolo_labels
from cauvis_lit.data.formats.labels import IN_NO_SPLIT, UNLISTED, Entry, RawSplit
from cauvis_lit.data.formats.paths import folder_role, group_by_folder, parent, role_of
from cauvis_lit.data.formats.split_lists import keep_out_of_training
from cauvis_lit.data.formats.tree import Tree
from cauvis_lit.data.formats.yolo_names import ClassFile, ClassFiles
from cauvis_lit.data.formats.yolo_pairs import LabelFiles
from cauvis_lit.data.formats.yolo_splits import DeclaredSplits
from cauvis_lit.errors import UserError


def read_splits(tree: Tree) -> list[RawSplit]:
    files = LabelFiles(tree)
    return _Export(tree, files).splits() if files.of_image else []


class _Export:
    def __init__(self, tree: Tree, files: LabelFiles) -> None:
        self.tree, self.files, self.labels = tree, files, files.of_image
        self.class_files = ClassFiles(tree)
        if not self.class_files.all:
            tree.remark("", "it has no data.yaml, classes.txt or obj.names, so classes are numbers")
        self._settle_class_files()

    def splits(self) -> list[RawSplit]:
        """The declared splits, and then the folders that they leave out."""
        tree, yamls = self.tree, self.class_files.yamls_for(self.files.folders())
        declared = DeclaredSplits(tree, self.files, yamls)
        splits = [self._read(split, images) for split, images in declared.found]
        # A val or test split may be a part of the folder that is named for training.
        pool, held_out = declared.in_training_folders, set[str]()
        for split, images in declared.found:
            if role_of(split.name) in ("val", "test") and not pool.issubset(images):
                held_out.update(map(tree.path, pool.intersection(images)))
        keep_out_of_training(splits, held_out)

        taken = {image for _, images in declared.found for image in images}
        folders = set(map(parent, self.labels))
        rest = [image for image in tree.images if image not in taken and parent(image) in folders]
        for name, images in self._by_folder(rest).items():
            if not declared.found or role_of(name) not in {None, *declared.roles}:
                splits.append(self._read(RawSplit(name, tree.path(parent(images[0]))), images))
            elif role_of(name) in (None, "train"):
                splits.append(self._read(RawSplit(UNLISTED, str(tree.root)), images))
            else:
                tree.report(IN_NO_SPLIT, *(file for x in images for file in self.labels.get(x, ())))
        self.files.report()
        return splits

    def _by_folder(self, images: list[str]) -> dict[str, list[str]]:
        """If the images' folders name no split, the folders of their labels may."""
        image_of = {self.labels[image][0]: image for image in images if image in self.labels}
        if any(map(folder_role, images)) or len(set(map(folder_role, image_of))) < 2:
            return group_by_folder(images)
        groups = group_by_folder(image_of)
        return {name: [image_of[file] for file in files] for name, files in groups.items()}

    def _settle_class_files(self) -> None:
        used = defaultdict[str, set[int]](set)
        for file in (files[0] for files in self.labels.values()):
            if (found := self.class_files.nearest(parent(file))) and found.alternative:
                with suppress(UserError, ValueError):  # The error is reported when it is read.
                    rows = filter(None, yolo_labels.read_rows(self.tree.path(file)))
                    used[found.file].update(int(parsing.to_number(row[0])) for row in rows)
        for found in (found for found in self.class_files.all if found.file in used):
            found.settle(self.tree.path(found.file), used[found.file])

    def _read(self, split: RawSplit, images: list[str]) -> RawSplit:
        for image in images:
            path, files = self.tree.path(image), self.labels.get(image)
            if not files and (similar := self.files.resembling(image)):
                kind = "images left out, as a label file with a similar name may be theirs"
                advice = "an empty label file marks a background"
                split.problems.append(Problem(kind, path, f"{similar}; {advice}"))
            elif not files:
                kind = "images without a label file, taken to have no objects"
                split.problems.append(Problem(kind, path))
                split.entries.append(Entry(path, path, []))
            elif len(files) > 1:
                cause = f"its labels could be {files[0]} or {files[1]}"
                split.problems.append(Problem(ERROR, path, cause))
            else:
                classes = self.class_files.nearest(parent(files[0]))
                options = classes, self._has_keypoints(classes)
                with split.reading(source := self.tree.path(files[0])) as notes:
                    rows = yolo_labels.read_rows(source)
                    boxes = parsing.read_each("line", rows, yolo_labels.read_box, *options, notes)
                    cased = classes.cased if classes else frozenset()
                    split.entries.append(Entry(path, source, boxes, cased=cased))
        return split

    def _has_keypoints(self, classes: ClassFile | None) -> bool:
        yamls = (x.content for x in (classes, *self.class_files.without_names) if x and x.content)
        content = next(yamls, {})
        has_polygons = content.get("task") in ("segment", "obb")
        return "kpt_shape" in content or (not has_polygons and self._sample_has_keypoints)

    @cached_property
    def _sample_has_keypoints(self) -> bool:
        files = [self.tree.path(files[0]) for files in self.labels.values()]
        return yolo_labels.have_keypoints(files[:: 1 + len(files) // 200])
