"""Reads lists of a split's images, such as train.txt, beside labels of any format."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.formats.coco import is_coco
from cauvis_lit.data.formats.labels import Entry, with_errors
from cauvis_lit.data.formats.parsing import read_json, read_lines, read_opening
from cauvis_lit.data.formats.tree import (
    REST,
    UNLISTED,
    Missing,
    Part,
    Tree,
    folder_role,
    parent,
    role_of,
    subset,
)
from cauvis_lit.data.formats.yolo_labels import is_label_file
from cauvis_lit.data.images import IMAGE_SUFFIXES
from cauvis_lit.errors import UserError
from cauvis_lit.utils.yaml_files import read_yaml

_TEXT = "", ".txt", ".csv", ".tsv", ".list", ".lst", ".part", ".jsonl"
_NESTED = ".json", ".yaml", ".yml"
_BINARY = ".xlsx", ".xls", ".pkl", ".npy", ".npz", ".mat"
_WAY_OUT = "Write lists such as test.txt with an image's name on each line, or move this file away."
_IMAGE = re.compile(f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?![^\\s,;|\"'\\]}}])", re.I)
_HEADER = re.compile(r"\b(image|img|file|name|path|id|photo|frame)[a-z_]*(?![\w./-])", re.I)
_SPLIT_WORD = re.compile(rb"\b(train|val(?!ue)|test|split|subset)", re.I)
_REPORT = re.compile(r"(?<![a-z])(log|pred(iction)?|result|score|metric|stat|error)s?(?![a-z])")
_PROSE = re.compile(r"(?<!\S)[a-z]{2,} [a-z]{2,}(?!\S)", re.I)
_COLUMN = re.compile(r"(^|[,;\t])\W*(split|subset|set|partition)\W*([,;\t]|$)", re.I)
_HELD_OUT = re.compile(r"(?<![a-z])(eval(uation)?|hold.?out|held.?out|dev)(?![a-z])", re.I)
_TRAINING = "train", "trainval"


def read_list(
    path: str, lines: Iterable[str], find: Callable[[str], str]
) -> Iterator[str | Problem]:
    """The files that the lines name, whatever else they hold. `find` gives one, or raises."""
    for number, line in enumerate(lines):
        try:
            yield from _read_line(line, find)
        except ValueError as error:
            is_header = number < 2 and _HEADER.search(line) and not _IMAGE.search(line)
            if not (is_header or re.match(r"#|sep=|[\s,;]*$", line)):
                yield Problem(ERROR, path, str(error))


def is_class_list(tree: Tree, file: str) -> bool:
    """Beside train.txt, VOC's cat_train.txt is for classification if each line ends in a flag."""
    words = file[len(parent(file)) :].split("_")
    ends = (parent(file) + "_".join(words[start:]) for start in range(1, len(words)))
    return any(Path(tree.path(end)).is_file() for end in ends) and all(
        re.search(r"\s-?[01]$", line) for line in read_lines(tree.path(file))
    )


def apply_lists(tree: Tree, parts: list[Part], problems: list[Problem]) -> list[Part]:
    """Follow the lists that the format has not read. Their images leave the training split."""
    roles, lists = {role_of(part.name) for part in parts} - {None}, []
    for name, file, lines in _find_lists(tree):
        path, role = tree.path(file), role_of(name)
        is_split = role or _HELD_OUT.search(name)
        if role in roles if is_split else len(roles) > 1:
            problems.append(Problem.remark(path, "not used, as the labels have their own splits"))
            continue
        find = partial(tree.image, homes=[parent(file)], role=role)
        items = [tree.path(x) if isinstance(x, str) else x for x in read_list(path, lines, find)]
        names_images = any(isinstance(item, str) for item in items) or _IMAGE.search(lines[-1])
        cause = f"it seems to list splits, but {lines[-1]!r:.80} is not understood"
        if is_split and names_images:
            lists.append((name, path, items))
        elif len(roles) > 1:
            problems.append(Problem.remark(path, f"{cause}, so the labels' own splits are used"))
        else:
            raise UserError(f"{path}: {cause}. {_WAY_OUT}")
    for file in () if roles or lists else tree.files(*_BINARY):
        if "split" in (name := Path(file).stem.lower()) or folder_role(f"{name}/") == "test":
            raise UserError(
                f"{tree.path(file)}: it seems to list splits, but is no text. {_WAY_OUT}"
            )
    parts = _reassign(parts, lists, problems) if lists else parts
    rest = [item for part in parts if part.name == REST for item in part.items]
    parts = [part for part in parts if part.name != REST]
    roles = {role_of(part.name) for part in parts}
    if rest and roles.isdisjoint(_TRAINING) and (lists or any(roles)):
        return [*parts, Part(REST, str(tree.root), iter(rest))]  # Only held-out images are listed.
    files = (item.source if isinstance(item, Entry) else item.file for item in rest)
    problems += (Problem(UNLISTED, file) for file in files if not _IMAGE.search(file[-6:]))
    return parts


def _reassign(
    parts: list[Part], lists: list[tuple[str, str, list[str | Problem]]], problems: list[Problem]
) -> list[Part]:
    contents = [list(with_errors(part.items)) for part in parts]
    entries = {x.image: x for items in contents for x in items if isinstance(x, Entry)}
    result, listed, held = [], set[str](), set[str]()
    for name, path, items in lists:
        images = [item for item in items if isinstance(item, str)]
        listed.update(images)
        held.update(() if role_of(name) in _TRAINING else images)
        if images and all(x not in entries or entries[x].source == x for x in images):
            problems.append(Problem.remark(path, "its images have no labels, so it is skipped"))
            continue
        kind = "listed images without labels, left out"
        found = (entries.get(x) or Problem(kind, x) if isinstance(x, str) else x for x in items)
        result.append(Part(name, path, iter(list(found))))
    trained = {
        item.image
        for part, content in zip(parts, contents, strict=True)
        for item in content
        if isinstance(item, Entry) and role_of(part.name) in _TRAINING
    }
    for (name, source, _), content in zip(parts, contents, strict=True):
        own = [item for item in content if isinstance(item, Entry)]
        others = [item for item in content if isinstance(item, Problem)]
        is_pool = name == REST or not (role_of(name) or trained)
        if all(entry.image in trained for entry in own):  # Also a val that repeats train.
            content = [*([x for x in own if x.image not in held] or own), *others]
        elif is_pool and any(entry.image in listed for entry in own):
            name, content = REST, [x for x in own if x.image not in listed]
            problems += others
        result.append(Part(name, source, iter(content)))
    return result


def _find_lists(tree: Tree) -> Iterator[tuple[str, str, list[str]]]:
    """Each list's name, file and lines."""
    for file in tree.files(*_TEXT, *_NESTED):
        path, (name, suffix) = tree.path(file), os.path.splitext(file[len(parent(file)) :].lower())  # noqa: PTH122
        name = re.sub("(?<=[a-z])(?=list|file|image|img|ids|name)", "_", name)  # As in testlist.
        if path in tree.lists_read or tree.has_image(file) or _REPORT.search(name):
            continue
        if tree.lists_read and re.search(r"ImageSets/(?!Main/)[^/]+/", file, re.I):
            continue
        in_folder = suffix in (".txt", ".csv") and folder_role(file)
        is_named = bool(role_of(name) or "split" in name or _HELD_OUT.search(name) or in_folder)
        is_plain = bool(subset(name)) and suffix in _TEXT and not re.search(r"\d", name)
        try:
            if not (is_named or _SPLIT_WORD.search(read_opening(path, 999))):
                continue
            if (not is_plain and is_label_file(path)) or is_class_list(tree, file):
                continue
            lines = _lines(path)
        except UserError:
            if is_plain or ("split" in name and read_opening(path, 1)):
                raise
            continue
        if not lines:
            continue
        if lists := _lists_in_table(tree, file, name, lines):
            yield from lists
        elif is_named and (
            _names_images(tree, file, lines) or (is_plain and not _PROSE.search(lines[-1]))
        ):
            # Which flag in a train_test_split.txt means which split is not known.
            yield "" if re.search("train.*test", name) else parent(file) + name, file, lines


def _lists_in_table(
    tree: Tree, file: str, name: str, lines: list[str]
) -> list[tuple[str, str, list[str]]]:
    """Where each line says its split. Counts, shares and a class named train are no such table."""
    by_role = defaultdict[str, list[str]](list)
    for line in lines:
        # Fields without digits only, since images have names such as train_7.
        words = filter(re.compile("[a-z_]+").fullmatch, re.split(r"[\s,;|\"':]+", line.lower()))
        roles = [word for word in words if subset(word) or _HELD_OUT.fullmatch(word)]
        by_role[roles[-1] if roles else ""].append(line)
    others, is_meant = by_role.pop("", []), "split" in name or _COLUMN.search(lines[0])
    fewest = 1 if is_meant and not role_of(name) else 2
    if not fewest <= len(by_role) < len(lines) - len(others) or 2 * len(others) >= len(lines):
        return []
    is_long = 2 * len(lines) > max(8, len(tree.images))
    has_ids = any(x[1:] and len(re.split(r"[\s,;|]+", x[1])) == 2 for x in by_role.values())
    names_images = partial(_names_images, tree, file, in_table=True)
    if not ((is_meant and (is_long or has_ids)) or any(map(names_images, by_role.values()))):
        return []
    unknown = [("", file, [line]) for line in others if names_images([line])]
    return [(parent(file) + role, file, some) for role, some in by_role.items()] + unknown


def _names_images(tree: Tree, file: str, lines: list[str], in_table: bool = False) -> bool:
    """Whether most of the first lines do. Any file holds numbers, so one counts only if alone."""

    def find(line: str, name: str) -> str:
        fields = [x for x in re.split(r"[\s,;|]+", line) if not (in_table and subset(x))]
        if name.replace(".", "").isdigit() and len(fields) > 1:
            raise Missing
        return tree.image(name, [parent(file)], None)

    hits = 0
    for line in lines[:20]:
        try:
            hits += bool(_read_line(line, partial(find, line)))
        except ValueError as error:
            hits += not isinstance(error, Missing)
    return 2 * hits >= len(lines[:20])


def _lines(path: str) -> list[str]:
    """In JSON and YAML, a line for each value or each object in a list, with the keys above it."""
    if not path.lower().endswith(_NESTED):
        return read_lines(path)
    if path.lower().endswith(".json"):
        content = [] if is_coco(path) else read_json(path)
    else:
        content = read_yaml(Path(path), as_text=True)
    lines, pending = [], list[tuple[str, Any]]([("", content)])
    while pending and not (isinstance(content, dict) and "names" in content):
        keys, value = pending.pop()
        if isinstance(value, list):
            pending += ((keys, _joined(item)) for item in value[::-1])
        elif isinstance(value, dict) and isinstance(value.get("split"), str):
            lines.append(f"{keys}{_joined(value)}")
        elif isinstance(value, dict):
            pending += ((f"{keys}{key}\t", item) for key, item in reversed(value.items()))
        else:
            lines.append(f"{keys}{value}")
    return lines


def _joined(item: Any) -> Any:
    texts = [x for x in item.values() if isinstance(x, str)] if isinstance(item, dict) else []
    return "\t".join(texts) or item


def _read_line(line: str, find: Callable[[str], str]) -> list[str]:
    """Try the whole line, then its columns, then its words. Only the last may not hold spaces."""
    ends = list(_IMAGE.finditer(line))
    attempts = [[line], re.split(r'[,;|\t"]', line), re.split(r"[\s,;|]+", line)]
    attempts.insert(2, [line[: end.end()] for end in ends[:1]])
    for fields in attempts[:1] if line.startswith("#") else attempts:
        found = {}
        for field in (field.strip(" \"'[]{}") for field in fields):
            # Further images are in the split too, unless they are of another type, as masks are.
            if not ends or (_IMAGE.findall(field) == [ends[0][0]] and field.endswith(ends[0][0])):
                with suppress(Missing):
                    found[find(re.sub(r"\.(xml|txt|json)$", "", field))] = field
        if len(found) > 1 and not ends:
            raise ValueError(f"{line!r:.200} could name {' or '.join(found)}")
        if found:
            return list(found)
    return [find(line)]
