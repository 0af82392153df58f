"""Follows lists of a split's images, such as test.txt or splits.json, beside any label format.

A list that is passed over puts test images into training. So a file that looks like a split list
is either understood or refused.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.formats import parsing
from cauvis_lit.data.formats.coco import is_coco
from cauvis_lit.data.formats.labels import IN_NO_SPLIT, UNLISTED, NotFound, RawSplit
from cauvis_lit.data.formats.paths import basename, folder_role, parent, role_of, split_folder
from cauvis_lit.data.formats.tree import Tree
from cauvis_lit.data.formats.yolo_labels import is_label_file
from cauvis_lit.data.images import IMAGE_SUFFIXES
from cauvis_lit.errors import UserError
from cauvis_lit.utils.yaml_files import read_yaml

TEXT_SUFFIXES = "", ".txt", ".csv", ".tsv", ".list", ".lst", ".part", ".jsonl"
_TRAINING_ROLES = "train", "trainval"
_NESTED_SUFFIXES = ".json", ".yaml", ".yml"
_BINARY_SUFFIXES = ".xlsx", ".xls", ".pkl", ".npy", ".npz", ".mat"
_ADVICE = "Write lists such as test.txt with an image's name on each line, or move this file away."
# In a file's name:
_REPORT = re.compile(r"(?<![a-z])(log|pred(iction)?|result|score|metric|stat|error)s?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(eval(uation)?|hold.?out|held.?out|dev)(?![a-z])", re.I)
# In its contents:
_IMAGE = re.compile(f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?![^\\s,;|\"'\\]}}])", re.I)
_HEADER = re.compile(r"\b(image|img|file|name|path|id|photo|frame)[a-z_]*(?![\w./-])", re.I)
_SPLIT_WORD = re.compile(rb"\b(train|val(?!ue)|test|split|subset)", re.I)
_SPLIT_COLUMN = re.compile(r"(^|[,;\t])\W*(split|subset|set|partition)\W*([,;\t]|$)", re.I)
_PROSE = re.compile(r"(?<!\S)[a-z]{2,} [a-z]{2,}(?!\S)", re.I)
_SEPARATOR = re.compile(r"[\s,;|]+")

_List = tuple[str, str, list[str]]  # The split's name, or "" if unknown; the file; its lines.


def apply_lists(tree: Tree, splits: list[RawSplit]) -> list[RawSplit]:
    """Follows the lists that the format has not read. Their images leave the training split."""
    roles = {role_of(split.name) for split in splits} - {None}
    lists = list(_usable_lists(tree, roles))
    for file in () if roles or lists else tree.files(*_BINARY_SUFFIXES):
        if "split" in (name := Path(file).stem.lower()) or folder_role(f"{name}/") == "test":
            raise UserError(
                f"{tree.path(file)}: it seems to list splits, but is no text. {_ADVICE}"
            )
    rest, named = RawSplit(UNLISTED, str(tree.root)), []
    for split in _regroup(tree, splits, lists) if lists else splits:
        if split.name == UNLISTED:
            rest.entries += split.entries
            rest.problems += split.problems
        else:
            named.append(split)
    files = [entry.source for entry in rest.entries] + [problem.file for problem in rest.problems]
    roles = {role_of(split.name) for split in named}
    if files and roles.isdisjoint(_TRAINING_ROLES) and (lists or any(roles)):
        return [*named, rest]  # Only held-out images are listed, so the rest are for training.
    tree.problems += (Problem(IN_NO_SPLIT, file) for file in files if not _IMAGE.search(file[-6:]))
    return named


def read_list(
    split: RawSplit, path: str, find: Callable[[str], str], lines: list[str] | None = None
) -> list[str]:
    """The files that a list names, as `find` gives them. Bad lines become errors of the split."""
    files = []
    for number, line in enumerate(lines or parsing.read_lines(path)):
        try:
            files += _read_line(line, find)
        except ValueError as error:
            is_header = number < 2 and _HEADER.search(line) and not _IMAGE.search(line)
            if not (is_header or re.match(r"#|sep=|[\s,;]*$", line)):
                split.problems.append(Problem(ERROR, path, str(error)))
    return files


def is_class_list(tree: Tree, file: str) -> bool:
    """Beside train.txt, VOC's cat_train.txt is for classification if each line ends in a flag."""
    words = basename(file).split("_")
    ends = (parent(file) + "_".join(words[start:]) for start in range(1, len(words)))
    return any(Path(tree.path(end)).is_file() for end in ends) and all(
        re.search(r"\s-?[01]$", line) for line in parsing.read_lines(tree.path(file))
    )


def keep_out_of_training(splits: list[RawSplit], held_out: set[str]) -> set[str]:
    """Removes these images from training splits and their copies. Returns what training had."""
    trained = {x.image for s in splits if role_of(s.name) in _TRAINING_ROLES for x in s.entries}
    for split in splits:
        if all(entry.image in trained for entry in split.entries):
            split.entries = [x for x in split.entries if x.image not in held_out] or split.entries
    return trained


def _usable_lists(tree: Tree, roles: set[str | None]) -> Iterator[tuple[RawSplit, list[str]]]:
    """An empty split and the images' paths, for each list whose role the labels lack."""
    for name, file, lines in _find_lists(tree):
        split, role = RawSplit(name, tree.path(file)), role_of(name)
        is_split = role or _HELD_OUT.search(name)
        if role in roles or (not is_split and len(roles) > 1):
            tree.remark(file, "not used, as the labels have their own splits")
            continue
        find = partial(tree.find_image, folders=[parent(file)], role=role)
        images = read_list(split, split.source, find, lines)
        cause = f"it seems to list splits, but {lines[-1]!r:.80} is not understood"
        if is_split and (images or _IMAGE.search(lines[-1])):
            yield split, list(map(tree.path, images))
        elif len(roles) > 1:
            tree.remark(file, f"{cause}, so the labels' own splits are used")
        else:
            raise UserError(f"{split.source}: {cause}. {_ADVICE}")


def _regroup(
    tree: Tree, splits: list[RawSplit], lists: list[tuple[RawSplit, list[str]]]
) -> Iterator[RawSplit]:
    """The lists' splits, and then the format's own with the images that remain theirs."""
    entries = {entry.image: entry for split in splits for entry in split.entries}
    for split, images in lists:
        split.entries = [entries[image] for image in images if image in entries]
        kind = "listed images without labels, left out"
        split.problems += (Problem(kind, image) for image in images if image not in entries)
        if images and all(entry.source == entry.image for entry in split.entries):
            text = "its images have no labels, so it is skipped"
            tree.problems.append(Problem.remark(split.source, text))
        else:
            yield split
    listed = {image for _, images in lists for image in images}
    held_out = {x for s, images in lists if role_of(s.name) not in _TRAINING_ROLES for x in images}
    trained = keep_out_of_training(splits, held_out)
    for split in splits:
        is_pool = split.name == UNLISTED or not (role_of(split.name) or trained)
        if is_pool and any(entry.image in listed for entry in split.entries):
            tree.problems += split.problems
            split = RawSplit(UNLISTED, "", [x for x in split.entries if x.image not in listed])
        yield split


def _find_lists(tree: Tree) -> Iterator[_List]:
    """The files that are named like a split list or that hold a table of splits."""
    for file in tree.files(*TEXT_SUFFIXES, *_NESTED_SUFFIXES):
        if (path := tree.path(file)) in tree.lists_read or tree.paired_with(file):
            continue
        name, suffix = Path(file).stem.lower(), Path(file).suffix.lower()
        name = re.sub("(?<=[a-z])(?=list|file|image|img|ids|name)", "_", name)  # As in testlist.
        is_other_task = tree.lists_read and re.search(r"ImageSets/(?!Main/)[^/]+/", file, re.I)
        if is_other_task or _REPORT.search(name):
            continue
        in_split_folder = suffix in (".txt", ".csv") and folder_role(file)
        is_likely = role_of(name) or "split" in name or _HELD_OUT.search(name) or in_split_folder
        is_certain = split_folder(name) and suffix in TEXT_SUFFIXES and not re.search(r"\d", name)
        try:
            if not (is_likely or _SPLIT_WORD.search(parsing.read_head(path, 999))):
                continue
            if (not is_certain and is_label_file(path)) or is_class_list(tree, file):
                continue
            lines = _flatten(path) if suffix in _NESTED_SUFFIXES else parsing.read_lines(path)
        except UserError:
            if is_certain or ("split" in name and parsing.read_head(path, 1)):
                raise
            continue
        if lines and (lists := _lists_in_table(tree, file, name, lines)):
            yield from lists
        elif (lines and is_likely) and (
            _names_images(tree, file, lines) or (is_certain and not _PROSE.search(lines[-1]))
        ):
            # Which flag in a train_test_split.txt means which split is not known.
            yield "" if re.search("train.*test", name) else parent(file) + name, file, lines
        elif lines[1:] and _SPLIT_COLUMN.search(lines[0]) and _names_images(tree, file, lines[1:]):
            yield "", file, lines


def _lists_in_table(tree: Tree, file: str, name: str, lines: list[str]) -> list[_List]:
    """The lists in a file whose lines each name a split. Counts or class names do not qualify."""
    by_role = defaultdict[str, list[str]](list)
    for line in lines:
        # Fields with digits are skipped, because images have names such as train_7.
        words = filter(re.compile("[a-z_]+").fullmatch, re.split(r"[\s,;|\"':]+", line.lower()))
        roles = [word for word in words if split_folder(word) or _HELD_OUT.fullmatch(word)]
        by_role[roles[-1] if roles else ""].append(line)
    others, says_split = by_role.pop("", []), "split" in name or _SPLIT_COLUMN.search(lines[0])
    min_roles = 1 if says_split and not role_of(name) else 2
    if not min_roles <= len(by_role) < len(lines) - len(others) or 2 * len(others) >= len(lines):
        return []
    is_long = 2 * len(lines) > max(8, len(tree.images))
    has_ids = any(rows[1:] and len(_SEPARATOR.split(rows[1])) == 2 for rows in by_role.values())
    names_images = partial(_names_images, tree, file, in_table=True)
    if not ((says_split and (is_long or has_ids)) or any(map(names_images, by_role.values()))):
        return []
    unknown = [("", file, [line]) for line in others if names_images([line])]
    return [(parent(file) + role, file, rows) for role, rows in by_role.items()] + unknown


def _names_images(tree: Tree, file: str, lines: list[str], in_table: bool = False) -> bool:
    """Whether most of the first lines name an image. A number counts only if it stands alone."""

    def find(line: str, name: str) -> str:
        fields = [x for x in _SEPARATOR.split(line) if not (in_table and split_folder(x))]
        if name.replace(".", "").isdigit() and len(fields) > 1:
            raise NotFound
        return tree.find_image(name, [parent(file)], None)

    hits = 0
    for line in lines[:20]:
        try:
            hits += bool(_read_line(line, partial(find, line)))
        except ValueError as error:
            hits += not isinstance(error, NotFound)
    return 2 * hits >= len(lines[:20])


def _flatten(path: str) -> list[str]:
    """JSON or YAML as a table: a line for each value or listed object, after the keys above it."""

    def rows(keys: str, value: Any, in_list: bool) -> list[str]:
        if isinstance(value, list):
            return [row for item in value for row in rows(keys, item, True)]
        if not isinstance(value, dict):
            return [f"{keys}{value}"]
        texts = "\t".join(item for item in value.values() if isinstance(item, str))
        if texts and (in_list or isinstance(value.get("split"), str)):
            return [keys + texts]
        return [row for key, item in value.items() for row in rows(f"{keys}{key}\t", item, False)]

    if path.lower().endswith(".json"):
        content = [] if is_coco(path) else parsing.read_json(path)
    else:
        content = read_yaml(Path(path), as_text=True)
    if isinstance(content, dict):
        content.pop("names", None)  # A class may be named train.
    try:
        return rows("", content, False)
    except RecursionError as error:
        raise UserError(f"{path}: nested too deeply to be a list of splits") from error


def _read_line(line: str, find: Callable[[str], str]) -> list[str]:
    """Tries the whole line, its columns, its start up to an image's suffix, and then its words."""
    first = _IMAGE.search(line)
    start = [line[: first.end()]] if first else []
    attempts = [[line], re.split(r'[,;|\t"]', line), start, _SEPARATOR.split(line)]
    for fields in attempts[:1] if line.startswith("#") else attempts:
        found = {}
        for field in (field.strip(" \"'[]{}") for field in fields):
            # Further images are in the split too, unless they are of another type, as masks are.
            if not first or (_IMAGE.findall(field) == [first[0]] and field.endswith(first[0])):
                with suppress(NotFound):
                    found[find(re.sub(r"\.(xml|txt|json)$", "", field))] = field
        if len(found) > 1 and not first:
            raise ValueError(f"{line!r:.200} could name {' or '.join(found)}")
        if found:
            return list(found)
    return [find(line)]
