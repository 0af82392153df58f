"""Finds the names of a YOLO export's class ids, in data.yaml, classes.txt or a similar file."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from cauvis_lit.data.class_names import case_sensitive
from cauvis_lit.data.formats import parsing
from cauvis_lit.data.formats.paths import ancestors, basename, parent, split_folder
from cauvis_lit.data.formats.tree import Tree
from cauvis_lit.errors import UserError
from cauvis_lit.utils.yaml_files import read_yaml

NAMES_FILE = re.compile(r"(.*/)?(_?classes\.txt|[^/]*\.names|_darknet\.labels)", re.I)
_USUAL_YAML = re.compile(r"(.*/)?data(set)?\.ya?ml", re.I)
_FIELD = r"\W*(class|label|category|name|id|index)[a-z_]*"
# Blank lines, comments, and titles such as "names:" or "id,name".
_NO_CLASS = re.compile(rf"|#\s.*|\w+:|{_FIELD}\W*[,;\t]{_FIELD}\W*|(id|index) {_FIELD}", re.I)
_SIGN = r"""(?:(?P<sign>["']?\s*[:,;=|\t]\s*|\s+-\s+|[.)]\s+)|\s+)"""
_ID_FIRST = re.compile(rf"""[,;"']*(?P<id>\d+)(\.0)?{_SIGN}(?P<name>.*\w.*)""")
_ID_LAST = re.compile(rf"""(?P<name>.+?){_SIGN}["']?(?P<id>\d+)[,;"']*""")
_UNCLEAR = (
    "its blank lines, titles or numbers leave unclear which class each id means. "
    "Write only a line such as '0: cat' for each class, with ids that count from 0."
)


@dataclass
class ClassFile:
    """A file that names the classes."""

    file: str
    names: dict[int, str]
    alternative: dict[int, str] | None = None  # The other way to read an ambiguous text file.
    content: dict[str, Any] = field(default_factory=dict)  # All of a YAML file.
    rows: list[str] = field(default_factory=list)  # The lines of a text file that states ids.

    @cached_property
    def cased(self) -> frozenset[str]:
        return case_sensitive(self.names.values())

    def settle(self, path: str, used: set[int]) -> None:
        """Chooses the reading that has a name for each id which the labels use."""
        readings = [x for x in (self.names, self.alternative) if x and used <= x.keys()]
        if not readings or any(readings[0][id] != readings[-1][id] for id in used):
            raise UserError(f"{path}: {_UNCLEAR}")
        self.names = readings[0]


class ClassFiles:
    """All such files of an export. Each folder of labels may have its own."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.nearest, self._choose = cache(self._nearest), cache(self._choose_in)
        self.all: list[ClassFile] = []
        self.without_names: list[ClassFile] = []  # A data.yaml may give only the splits.
        for file in tree.files(".yaml", ".yml"):
            path = tree.path(file)
            if _USUAL_YAML.fullmatch(file) or re.search("(?m)^names", parsing.read_text(path, 1)):
                found = _read_yaml(file, path)
                (self.all if found.names else self.without_names).append(found)
        for file in filter(NAMES_FILE.fullmatch, tree.files(".txt", ".names", ".labels")):
            self.all.append(_read_text(file, tree.path(file)))
        for file in tree.files(".json"):
            if basename(file).lower() == "notes.json":
                self._add_notes(file, tree.path(file))
        # If the root is the folder of one split, the export's data.yaml lies above it.
        root = tree.root.resolve()
        if not self.all and split_folder(root.name) and (root.parent / "data.yaml").is_file():
            above = _read_yaml("../data.yaml", str(root.parent / "data.yaml"), needs_names=True)
            above.content = {k: v for k, v in above.content.items() if k in ("kpt_shape", "task")}
            self.all.append(above)
        self._below = defaultdict[str, list[ClassFile]](list)
        for found in self.all:
            for folder in ancestors(found.file):
                self._below[folder].append(found)

    def yamls_for(self, folders: set[str]) -> list[ClassFile]:
        """The YAML files that describe these folders of labels."""
        used = {found.file for found in map(self.nearest, folders) if found}
        return [x for x in self.all if x.content and x.file in used] or self.without_names

    def _add_notes(self, file: str, path: str) -> None:
        """Label Studio's classes.txt need not be in the order of the ids, which notes.json has."""
        if b'"categories"' not in parsing.read_head(path, 999):
            return
        items = parsing.objects_in(path, parsing.read_json(path), "categories")
        names = _by_id(path, {str(item.get("id")): item.get("name") for item in items})
        beside = [other for other in self.all if parent(other.file) == parent(file)]
        for other in beside:
            is_reordered = set(names.values()) in (set(other.names.values()), set(other.rows))
            if is_reordered and not other.content:
                other.file, other.names, other.alternative = file, names, None
            elif other.names != names and list(names) != list(range(len(names))):
                raise UserError(f"{path}: {other.file} names other classes; remove one of the two")
        self.all += [] if beside else [ClassFile(file, names)]

    def _nearest(self, folder: str) -> ClassFile | None:
        """A YAML file above the labels, as Ultralytics would use, or else the nearest file."""
        found = (self._choose(x, yaml) for yaml in (True, False) for x in ancestors(folder))
        return next(filter(None, found), None)

    def _choose_in(self, folder: str, only_yaml: bool) -> ClassFile | None:
        """Chooses among the YAML files in this very folder, or among all the files below it."""
        files = self._below[folder]
        if only_yaml:
            files = [x for x in files if x.content and parent(x.file) == folder]
        files = [x for x in files if _USUAL_YAML.fullmatch(x.file)] or files
        for other in files:
            if other.names != files[0].names:
                path = self.tree.path(files[0].file)
                raise UserError(f"{path}: {other.file} names other classes; remove one of the two")
        return files[0] if files else None


def _read_text(file: str, path: str) -> ClassFile:
    """A class's id is the number of its line, unless each line states an id."""
    lines = [line.strip() for line in parsing.read_text(path).splitlines()]
    by_line = {id: line for id, line in enumerate(lines) if not _NO_CLASS.fullmatch(line)}
    if not (rows := list(by_line.values())):
        raise UserError(f"{path}: it names no classes")
    for pattern in (_ID_FIRST, _ID_LAST):
        matches = [match for row in rows if (match := pattern.fullmatch(row))]
        stated = {int(match["id"]): match["name"].strip(" ,;\"'") for match in matches}
        has_signs = all(match["sign"] for match in matches)
        if not has_signs and len(set(stated.values())) < len(matches):
            continue  # In "30 mph" and "50 mph", the numbers are part of the names.
        if len(stated) == len(rows) and 0 in stated:
            return ClassFile(file, stated, rows=rows)
        if len(stated) == len(rows):
            counts_lines = list(stated) == list(range(1, len(rows) + 1))
            in_order = dict(enumerate(stated.values() if counts_lines else rows))
            return ClassFile(file, in_order, stated, rows=rows)
        if {0, 1} <= stated.keys() and (has_signs or pattern is _ID_FIRST):
            raise UserError(f"{path}: {_UNCLEAR}")
    # Whether a line without a class takes up an id depends on the tool that wrote the labels.
    return ClassFile(file, dict(enumerate(rows)), by_line if max(by_line) >= len(rows) else None)


def _read_yaml(file: str, path: str, needs_names: bool = False) -> ClassFile:
    content = read_yaml(Path(path), as_text=True)
    if not isinstance(content, dict):
        raise UserError(f"{path}: it should hold keys such as names: [cat, dog]")
    if "names" not in content and not needs_names:
        return ClassFile(file, {}, content=content)
    given = content.get("names", [])
    names = _by_id(path, dict(enumerate(given)) if isinstance(given, list) else given)
    if isinstance(given, list) and parsing.to_number(content.get("nc") or len(names)) != len(names):
        raise UserError(f"{path}: nc is {content['nc']}, but names has {len(names)} classes")
    return ClassFile(file, names, content=content)


def _by_id(path: str, given: Any) -> dict[int, str]:
    if not (isinstance(given, dict) and given):
        raise UserError(f"{path}: names should list the classes, as in names: [cat, dog]")
    for id, name in given.items():
        if not (str(id).isdecimal() and isinstance(name, str) and name.strip()):
            raise UserError(f"{path}: names: {id}: {name!r:.40} is not a class name")
    return {int(id): name.strip() for id, name in given.items()}
