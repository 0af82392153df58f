"""Finds the names of a YOLO export's class numbers, in data.yaml, classes.txt or the like."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from cauvis_lit.data.class_names import case_sensitive
from cauvis_lit.data.formats.parsing import (
    objects_in,
    read_json,
    read_lines,
    read_opening,
    read_text,
    to_number,
)
from cauvis_lit.data.formats.tree import Tree, parent, subset
from cauvis_lit.errors import UserError
from cauvis_lit.utils.yaml_files import read_yaml

NAMES_FILE = re.compile(r"(.*/)?(_?classes\.txt|[^/]*\.names|_darknet\.labels)", re.I)
_USUAL_YAML = re.compile(r"(.*/)?data(set)?\.ya?ml", re.I)


@dataclass
class Legend:
    """A file that names the classes."""

    file: str
    names: dict[int, str]
    content: dict[str, Any] = field(default_factory=dict)  # All of it, if it is YAML.

    @cached_property
    def cased(self) -> frozenset[str]:
        return case_sensitive(self.names.values())


class Legends:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.of, self._choose = cache(self._nearest), cache(self._choose_in)
        self.unnamed: list[Legend] = []  # A data.yaml may give only the splits.
        self.all = self._with_notes(list(self._read())) or self._above()
        self._under: defaultdict[str, list[Legend]] = defaultdict(list)
        for legend in self.all:
            for folder in _folders_above(legend.file):
                self._under[folder].append(legend)

    def _with_notes(self, legends: list[Legend]) -> list[Legend]:
        """Label Studio's classes.txt need not be in the order of the ids, which notes.json has."""
        for file in self.tree.files(".json"):
            path = self.tree.path(file)
            if Path(file).name.lower() != "notes.json" or b'"categories"' not in read_opening(
                path, 999
            ):
                continue
            items = objects_in(path, read_json(path), "categories")
            names = _numbered(path, {str(item.get("id")): item.get("name") for item in items})
            beside = [x for x in legends if parent(x.file) == parent(file) and x.names != names]
            for other in beside:
                is_reordered = set(other.names.values()) == set(names.values())
                if is_reordered and not other.content:
                    other.file, other.names = file, names
                elif list(names) != list(range(len(names))):
                    raise UserError(
                        f"{path}: {other.file} names other classes; remove one of the two"
                    )
            legends += [] if beside else [Legend(file, names)]
        return legends

    def _read(self) -> Iterator[Legend]:
        for file in self.tree.files(".yaml", ".yml"):
            path = self.tree.path(file)
            likely = _USUAL_YAML.fullmatch(file) or re.search("(?m)^names", read_text(path, 1))
            if likely and "names" in (content := _read_description(path)):
                yield Legend(file, _yaml_names(path, content), content)
            elif likely:
                self.unnamed.append(Legend(file, {}, content))
        for file in self.tree.files(".txt", ".names", ".labels"):
            if NAMES_FILE.fullmatch(file):
                if not (names := read_lines(self.tree.path(file))):
                    raise UserError(f"{self.tree.path(file)}: it names no classes")
                yield Legend(file, dict(enumerate(names)))

    def _above(self) -> list[Legend]:
        """That of the whole export, if this is the folder of one of its splits."""
        root = self.tree.root.resolve()
        if not (subset(root.name) and (path := root.parent / "data.yaml").is_file()):
            return []
        content = _read_description(str(path))
        shape = {key: value for key, value in content.items() if key in ("kpt_shape", "task")}
        return [Legend("../data.yaml", _yaml_names(str(path), content), shape)]

    def _nearest(self, folder: str) -> Legend | None:
        """A YAML file above the labels, as for Ultralytics, or else the nearest file."""
        above = _folders_above(folder)[::-1]
        for described in (True, False):
            for candidate in above:
                if legend := self._choose(candidate, described):
                    return legend
        return None

    def _choose_in(self, folder: str, described: bool) -> Legend | None:
        """Of the YAML files in this very folder, or of all the files at any depth."""
        legends = self._under[folder]
        if described:
            legends = [x for x in legends if x.content and parent(x.file) == folder]
        legends = [x for x in legends if _USUAL_YAML.fullmatch(x.file)] or legends
        for other in legends:
            if other.names != legends[0].names:
                path = self.tree.path(legends[0].file)
                raise UserError(f"{path}: {other.file} names other classes; remove one of the two")
        return legends[0] if legends else None


def _folders_above(file: str) -> list[str]:
    """From the root down."""
    return list(accumulate((f"{name}/" for name in file.split("/")[:-1]), initial=""))


def _read_description(path: str) -> dict[str, Any]:
    content = read_yaml(Path(path), as_text=True)
    if not isinstance(content, dict):
        raise UserError(f"{path}: it should hold keys such as names: [cat, dog]")
    return content


def _yaml_names(path: str, content: dict[str, Any]) -> dict[int, str]:
    given = content.get("names", [])
    names = _numbered(path, dict(enumerate(given)) if isinstance(given, list) else given)
    if isinstance(given, list) and to_number(content.get("nc") or len(names)) != len(names):
        raise UserError(f"{path}: nc is {content['nc']}, but names has {len(names)} classes")
    return names


def _numbered(path: str, given: Any) -> dict[int, str]:
    names = {}
    for number, name in given.items() if isinstance(given, dict) else ():
        if not (str(number).isdecimal() and isinstance(name, str) and name.strip()):
            raise UserError(f"{path}: names: {number}: {name!r:.40} is not a class's name")
        names[int(number)] = name.strip()
    if not names:
        raise UserError(f"{path}: names should list the classes, as in names: [cat, dog]")
    return names
