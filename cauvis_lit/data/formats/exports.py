"""Reading all that a labelling tool's export holds, whatever its format."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cauvis_lit.data.checks.cleaning import clean
from cauvis_lit.data.checks.problems import ERROR, Problem, errors_among
from cauvis_lit.data.class_names import case_sensitive, fold
from cauvis_lit.data.formats.coco import find_coco
from cauvis_lit.data.formats.cvat import find_cvat
from cauvis_lit.data.formats.labelme import find_labelme
from cauvis_lit.data.formats.labels import Entry, Labels
from cauvis_lit.data.formats.split_lists import apply_lists
from cauvis_lit.data.formats.tree import Part, Tree, role_of, stem
from cauvis_lit.data.formats.voc import find_voc
from cauvis_lit.data.formats.yolo import find_yolo
from cauvis_lit.data.split import Unusable
from cauvis_lit.errors import UserError

FORMATS = {
    "coco": find_coco,
    "voc": find_voc,
    "yolo": find_yolo,
    "cvat": find_cvat,
    "labelme": find_labelme,
}
"""Each gives the splits that it finds, and adds the problems that belong to none of them."""
_ORIGINALS = ("cvat", "labelme")  # Often kept beside the labels that they were converted to.
_MAIN = ("train", "val", "test")
_TWICE = " is labelled twice, and differently"


class Export(NamedTuple):
    splits: dict[str, Labels]  # By their names in the export.
    problems: list[Problem]  # Those of no one split.


def read_export(
    root: Path, skipped: Collection[Path], format: str | None, ignore_sizes: bool, skip_broken: bool
) -> Export:
    tree = Tree(root, skipped)
    kind, parts, problems = _find_format(tree, format)
    parts = apply_lists(tree, parts, problems)
    splits, absent, used = dict[str, Labels](), list[Problem](), set[str]()
    claimed: dict[str, int] = {}

    def homeless(name: str) -> bool:
        """Whether other splits have a folder of images, and this one has none."""
        return role_of(name) in {*_MAIN} - tree.roles and any(tree.roles)

    for name, source, items in sorted(parts, key=lambda part: homeless(part.name)):
        # The names of its absent images, such as frame_0, may be those of another split's.
        borrowed = set(claimed) if homeless(name) else set()
        # Other files may well hold another version of the same images' labels.
        labels = Labels.gather(_once_each(items, claimed if role_of(name) in _MAIN else {}))
        used.update(labels.images)
        causes = [error.detail for error in errors_among(labels.problems)]
        excused = all(
            cause.startswith("there is no ") or cause.removesuffix(_TWICE) in borrowed
            for cause in causes
        )
        if excused and (borrowed.issuperset(labels.images) if causes else not labels):
            first = causes[0].replace(_TWICE, " is another split's") if causes else ""
            why = f"its images are absent ({first})" if first else "it has no images"
            absent.append(Problem.remark(source, f"{why}, so this split is skipped"))
            continue
        if name in splits:
            raise UserError(
                f"{source}: another file holds the split {name or 'of this folder'} too"
            )
        # By name, so that the order depends on neither the format nor the tool.
        keys = [(fold(stem(image).rpartition("/")[2]), image) for image in labels.images]
        labels = labels.take(sorted(range(len(keys)), key=keys.__getitem__))
        splits[name] = clean(
            labels, relative=kind == "yolo", ignore_sizes=ignore_sizes, decode=skip_broken
        )
    if not splits:
        advice = "no split has images; were they left out of the export?"
        raise Unusable([Problem(ERROR, str(root), f"{advice} {absent[0]}")])
    problems += absent + tree.passed_over
    if not any(errors_among(labels.problems) for labels in splits.values()):
        unused = (path for path in map(tree.path, tree.images) if path not in used)
        problems += (Problem("images in no split's labels, left out", path) for path in unused)
    # Without ids, only a single letter's case is surely meant.
    names = {name for labels in splits.values() for name in labels.names}
    cased = case_sensitive(name for name in names if len(name) == 1)
    cased = cased.union(*(labels.cased for labels in splits.values()))
    splits = {name: replace(labels, cased=cased) for name, labels in splits.items()}
    if merged := ", ".join(sorted(case_sensitive(names) - cased)):
        text = (
            f"names that differ only in case are one class, unless data.classes has both: {merged}"
        )
        problems.append(Problem.remark(root, text))
    if skip_broken:
        splits = {
            key: replace(x, problems=_pardon(x.problems)) if x else x for key, x in splits.items()
        }
    return Export(splits, _pardon(problems) if skip_broken else problems)


def _find_format(tree: Tree, format: str | None) -> tuple[str, list[Part], list[Problem]]:
    found: list[tuple[str, list[Part], list[Problem]]] = []
    for kind in sorted(FORMATS, key=lambda kind: kind != format):
        if found and kind in _ORIGINALS and found[0][0] not in _ORIGINALS:
            continue
        if parts := FORMATS[kind](tree, problems := list[Problem]()):
            if kind == format:
                return kind, parts, problems
            found.append((kind, parts, problems))
    if not found:
        raise UserError(
            f"{tree.root}: holds {len(tree.images):,} images, and no labels of them in VOC, COCO, "
            "YOLO, CVAT or LabelMe format"
            + ("; unpack the archive first" if tree.files(".zip", ".tar", ".gz") else "")
        )
    if found[1:]:
        both = " and ".join(f"{kind} ({parts[0].source})" for kind, parts, _ in found)
        raise UserError(f"{tree.root}: has labels in {both}; choose with --data.reader.format")
    return found[0]


def _once_each(
    items: Iterable[Entry | Problem], claimed: dict[str, int]
) -> Iterator[Entry | Problem]:
    """`claimed` keeps a hash of each image's boxes. Two sets of them mean a mistaken image."""
    seen = set()
    for item in items:
        if isinstance(item, Problem):
            yield item
            continue
        boxes = hash(frozenset((name, hard, *corners) for name, hard, corners in item.boxes))
        if claimed.setdefault(item.image, boxes) != boxes:
            yield Problem(ERROR, item.source, item.image + _TWICE)
        elif item.image in seen:
            yield Problem("images listed again, read once", item.image)
        else:
            seen.add(item.image)
            yield item


def _pardon(problems: list[Problem]) -> list[Problem]:
    kind = "errors, whose images are left out"
    return [item._replace(kind=kind) if item.kind == ERROR else item for item in problems]
