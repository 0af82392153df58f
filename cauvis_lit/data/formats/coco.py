"""COCO: a JSON file for each split, beside its images or in `annotations`."""

import re
from collections import Counter, defaultdict
from typing import Any

from cauvis_lit.data.checks.problems import ERROR, Problem
from cauvis_lit.data.class_names import case_sensitive
from cauvis_lit.data.formats import parsing, shapes
from cauvis_lit.data.formats.labels import Entry, RawSplit
from cauvis_lit.data.formats.parsing import objects_in, to_flag, to_number, to_numbers
from cauvis_lit.data.formats.paths import basename, key_of, parent, role_of, stem
from cauvis_lit.data.formats.tree import Tree
from cauvis_lit.errors import UserError

_USUAL_NAME = re.compile(r"(.*/)?(instances_[^/]*|_annotations[^/]*)\.json", re.I)
_OTHER_TASK = re.compile(r"(.*/)?(captions|person_keypoints|image_info|stuff|panoptic)_[^/]*", re.I)
_NOT_THE_SPLIT = re.compile(r"^instances_?|^_?annotations[._]?(coco)?|^result$")  # In a file name.
_HEAD = re.compile(rb'[^\[{]*\{.*?"(images|annotations)"\s*:\s*\[', re.S)

_ById = dict[str, dict[str, Any]]


def is_coco(path: str) -> bool:
    """Judges by the file's first bytes, or by its name, so that a broken file is reported."""
    head = parsing.read_head(path, 2**20)
    is_results = head.lstrip().startswith(b"[")
    return bool(_HEAD.match(head) or (_USUAL_NAME.fullmatch(path) and not is_results))


def read_splits(tree: Tree) -> list[RawSplit]:
    files, splits = [file for file in tree.files(".json") if is_coco(tree.path(file))], []
    for file in [file for file in files if not _OTHER_TASK.fullmatch(file)] or files:
        name = key_of(parent(file)) + _NOT_THE_SPLIT.sub("", basename(stem(file)).lower())
        splits.append(split := RawSplit(name.strip("/"), tree.path(file)))
        with split.reading(split.source) as notes:
            _read_file(tree, split, [f"{split.name}/", parent(file), ""], notes)
    return splits


def read_ids(path: str) -> tuple[list[tuple[str, Any]], ...]:
    """The images' file names with their ids, and the categories' names with theirs.

    Categories with a box come last, because Roboflow adds one without that may repeat a name.
    """
    images, categories, annotations = _load(path)
    used = {_id(item.get("category_id")) for item in annotations}
    ordered = [categories[key] for key in sorted(categories, key=used.__contains__)]
    return (
        [(str(item["file_name"]).strip(), item["id"]) for item in images.values()],
        [(str(item["name"]).strip(), item["id"]) for item in ordered],
    )


def _read_file(tree: Tree, split: RawSplit, folders: list[str], notes: Counter[str]) -> None:
    images, categories, annotations = _load(path := split.source)
    names = {key: str(item["name"]).strip() for key, item in categories.items()}
    boxes, broken = defaultdict[str, list[shapes.Box]](list), set[str]()
    has_crowds = not all(map(_is_crowd_mask, annotations))  # Some tools mark every mask as one.
    for number, item in enumerate(annotations, 1):
        owner = _id(item.get("image_id"))
        try:
            if owner not in images:
                raise ValueError(f"no image has its image_id {owner:.40}")
            if box := _read_box(item, names, has_crowds, notes):
                boxes[owner].append(box)
        except ValueError as error:
            broken.add(owner)
            of = f" of {images[owner]['file_name']}" if owner in images else ""
            cause = f"annotation {item.get('id', number)}{of}: {error}"
            split.problems.append(Problem(ERROR, path, cause))
    if unused := set(names.values()) - {box[0] for some in boxes.values() for box in some}:
        listed = ", ".join(sorted(unused))
        split.problems.append(Problem("categories without a box", path, listed, len(unused)))
    # Roboflow adds the project's name as the supercategory of the others. It is not a class.
    above = {str(item.get("supercategory")) for item in categories.values()}
    cased = case_sensitive(set(names.values()) - (above & unused))
    for key, item in images.items():
        with split.reading(path):
            image = tree.find_image(str(item["file_name"]).strip(), folders, role_of(split.name))
            size = to_number(item.get("width")), to_number(item.get("height"))
            if key not in broken:
                split.entries.append(Entry(tree.path(image), path, boxes[key], size, cased))


def _load(path: str) -> tuple[_ById, _ById, list[dict[str, Any]]]:
    """The images, the categories and the annotations."""
    content = parsing.read_json(path)
    if not isinstance(content, dict) or "images" not in content:
        raise UserError(f'{path}: not COCO labels: it has no "images"')
    images, categories = _ById(), _ById()
    for found, key, needed in ((images, "images", "file_name"), (categories, "categories", "name")):
        for number, item in enumerate(objects_in(path, content, key), 1):
            for field in ("id", needed):
                if not isinstance(item.get(field), str | int | float) or item[field] == "":
                    raise UserError(f'{path}: entry {number} of "{key}" has no "{field}"')
            if found.setdefault(_id(item["id"]), item)[needed] != item[needed]:
                raise UserError(f'{path}: two "{key}" have the id {item["id"]}')
    return images, categories, objects_in(path, content, "annotations")


def _id(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(value).removesuffix(".0")


def _is_crowd_mask(item: dict[str, Any]) -> bool:
    return isinstance(item.get("segmentation"), dict) and to_flag(item.get("iscrowd"), Counter())


def _read_box(
    item: dict[str, Any], names: dict[str, str], has_crowds: bool, notes: Counter[str]
) -> shapes.Box | None:
    if (category := _id(item.get("category_id"))) not in names:
        raise ValueError(f"no category has its category_id {category:.40}")
    if "keypoints" in item and "area" not in item and names[category] == "default":
        notes[shapes.NO_BOXES] += 1  # Label Studio gathers an image's keypoints in such an item.
        return None
    box, outline = item.get("bbox"), item.get("segmentation")
    extras = item["attributes"] if isinstance(item.get("attributes"), dict) else {}
    if isinstance(outline, list) and outline and (not box or box == [0, 0, 0, 0]):
        polygons = outline if all(isinstance(part, list) for part in outline) else [outline]
        corners = shapes.bounds([x for part in polygons for x in shapes.bounds(to_numbers(part))])
        notes[shapes.POLYGONS] += 1
    elif isinstance(box, list) and len(box) == 4:
        left, top, width, height = to_numbers(box)
        if width < 0 or height < 0:
            raise ValueError(f"its bbox {box} has a negative width or height")
        corners = left, top, left + width, top + height
        if abs(angle := to_number(extras.get("rotation", 0))) > 0:
            corners = shapes.rotated_bounds(corners, angle)
            notes[shapes.ROTATED] += 1
    else:
        raise ValueError("it has neither a bbox of four numbers nor a polygon")
    flags = [item.get("ignore"), extras.get("iscrowd"), extras.get("is_crowd")]
    # CVAT, which gives each shape the attribute `occluded`, marks all its masks as crowds.
    if _is_crowd_mask(item) and ("occluded" in extras or not has_crowds):
        notes["masks marked iscrowd for their encoding, read as single objects"] += 1
    else:
        flags.append(item.get("iscrowd"))
    return names[category], any(flag and to_flag(flag, notes) for flag in flags), corners
