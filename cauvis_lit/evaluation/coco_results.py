"""Detections as COCO's results, which name images and classes by the ids of a label file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from cauvis_lit.data.class_names import match_classes
from cauvis_lit.data.formats.coco import read_ids
from cauvis_lit.errors import UserError


class CocoResults:
    """Without a label file, images and classes are numbered from 1, or by an all-digit name."""

    def __init__(self, names: Sequence[str], classes: Sequence[str], labels: Path | None) -> None:
        if labels is None:
            stems = [PurePosixPath(name).stem for name in names]
            numbers = [int(stem) for stem in stems if stem.isascii() and stem.isdigit()]
            ids = numbers if len(set(numbers)) == len(names) else range(1, len(names) + 1)
            self.images: dict[str, Any] = dict(zip(names, ids, strict=True))
            self.categories = {name: number for number, name in enumerate(classes, 1)}
            return
        images, categories = read_ids(str(labels))
        self.images = _match_files(names, images, labels)
        indices = match_classes(classes, [name for name, _ in categories])
        matches = zip(classes, indices, strict=True)
        self.categories = {name: categories[index][1] for name, index in matches if index >= 0}
        if not self.categories:
            raise UserError(f"{labels}: has none of the classes {', '.join(classes)}")

    def rows(self, name: str, detections: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return [
            {
                "image_id": self.images[name],
                "category_id": self.categories[item["label"]],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": item["score"],
                "file_name": name,
            }
            for item in detections
            if item["label"] in self.categories
            for x1, y1, x2, y2 in [item["box"]]
        ]


def _match_files(
    names: Sequence[str], images: Iterable[tuple[str, Any]], labels: Path
) -> dict[str, Any]:
    """By the file's name and, where that repeats, by its folders too."""
    listed = defaultdict(list)
    for path, number in images:
        path = "/" + path.replace("\\", "/")
        listed[path.rpartition("/")[2]].append((path, number))
    owners: dict[Any, str] = {}
    for name in names:
        found = listed[name.rpartition("/")[2]]
        if len(found) > 1:
            found = [(p, n) for p, n in found if p.endswith(f"/{name}") or f"/{name}".endswith(p)]
        if len(found) != 1:
            raise UserError(f"{labels}: lists {'more than one' if found else 'no'} image {name}")
        if (other := owners.setdefault(found[0][1], name)) != name:
            raise UserError(f"{labels}: its image {found[0][0][1:]} could be {other} or {name}")
    return {name: number for number, name in owners.items()}
