"""COCO: a JSON file for each split, beside its images or in `annotations`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from cauvis_lit.data.checks.problems import ERROR, Problem, counted
from cauvis_lit.data.class_names import case_sensitive
from cauvis_lit.data.formats.labels import Box, Entry
from cauvis_lit.data.formats.parsing import (
    NO_BOXES,
    POLYGONS,
    TURNED,
    around,
    around_turned,
    objects_in,
    read_json,
    read_opening,
    to_flag,
    to_number,
    to_numbers,
)
from cauvis_lit.data.formats.tree import Part, Tree, parent, place, role_of, stem
from cauvis_lit.errors import UserError

_USUAL_NAME = re.compile(r"(.*/)?(instances_[^/]*|_annotations[^/]*)\.json", re.I)
_OTHER_TASK = re.compile(r"(.*/)?(captions|person_keypoints|image_info|stuff|panoptic)_[^/]*", re.I)
_OPENING = re.compile(rb'[^\[{]*\{.*?"(images|annotations)"\s*:\s*\[', re.S)


def find_coco(tree: Tree, problems: list[Problem]) -> list[Part]:
    files = [file for file in tree.files(".json") if is_coco(tree.path(file))]
    parts = []
    for file in [file for file in files if not _OTHER_TASK.fullmatch(file)] or files:
        own = re.sub(r"^instances_?|^_?annotations[._]?(coco)?|^result$", "", _name(file))
        name = (place(parent(file)) + own).strip("/")
        homes = [f"{name}/", parent(file), ""]
        parts.append(Part(name, tree.path(file), _read(tree, tree.path(file), homes, name)))
    return parts


def read_ids(path: str) -> tuple[list[tuple[str, Any]], ...]:
    """The images' file names with their ids, and the categories' names with theirs.

    Categories with a box come last: Roboflow adds one without, which may repeat a name.
    """
    content = _load(path)
    used = {_id(item.get("category_id")) for item in objects_in(path, content, "annotations")}
    images = _by_id(path, content, "images", "file_name").values()
    categories = _by_id(path, content, "categories", "name")
    kinds = [categories[key] for key in sorted(categories, key=used.__contains__)]
    return (
        [(str(item["file_name"]).strip(), item["id"]) for item in images],
        [(str(item["name"]).strip(), item["id"]) for item in kinds],
    )


def _name(file: str) -> str:
    return stem(file).rpartition("/")[2].lower()


def is_coco(path: str) -> bool:
    """By its name, so that a broken one is reported, or by its opening, in any encoding."""
    opening = read_opening(path, 2**20)
    detections = opening.lstrip().startswith(b"[")
    return bool(_OPENING.match(opening) or (_USUAL_NAME.fullmatch(path) and not detections))


def _read(tree: Tree, path: str, homes: list[str], name: str) -> Iterator[Entry | Problem]:
    content = _load(path)
    images = _by_id(path, content, "images", "file_name")
    categories = _by_id(path, content, "categories", "name")
    names = {key: str(item["name"]).strip() for key, item in categories.items()}
    boxes: defaultdict[str, list[Box]] = defaultdict(list)
    broken, mended = set(), Counter[str]()
    items = objects_in(path, content, "annotations")
    has_crowds = not all(map(_is_crowd_mask, items))  # Some tools mark every mask as a crowd.
    for number, item in enumerate(items, 1):
        owner = _id(item.get("image_id"))
        try:
            if owner not in images:
                raise ValueError(f"no image has its image_id {owner:.40}")
            if (
                "keypoints" in item
                and "area" not in item
                and names.get(_id(item.get("category_id"))) == "default"
            ):
                mended[NO_BOXES] += 1  # Label Studio gathers an image's keypoints in this one.
            else:
                boxes[owner].append(_read_box(item, names, has_crowds, mended))
        except ValueError as error:
            broken.add(owner)
            of = f" of {images[owner]['file_name']}" if owner in images else ""
            yield Problem(ERROR, path, f"annotation {item.get('id', number)}{of}: {error}")
    del content, items
    yield from counted(mended, path)
    if unused := set(names.values()) - {box[0] for some in boxes.values() for box in some}:
        yield Problem("categories without a box", path, ", ".join(sorted(unused)), len(unused))
    # Roboflow adds the project's name as a category above the others, and it is no class.
    above = {str(item.get("supercategory")) for item in categories.values()}
    cased = case_sensitive(set(names.values()) - (above & unused))
    for key, item in images.items():
        try:
            image = tree.image(str(item["file_name"]).strip(), homes, role_of(name))
        except ValueError as error:
            yield Problem(ERROR, path, str(error))
            continue
        if key not in broken:
            stated = to_number(item.get("width")), to_number(item.get("height"))
            yield Entry(tree.path(image), path, boxes.pop(key, []), stated, cased)


def _load(path: str) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict) or "images" not in content:
        raise UserError(f'{path}: not COCO labels: it has no "images"')
    return content


def _by_id(path: str, content: dict[str, Any], key: str, needed: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for number, item in enumerate(objects_in(path, content, key), 1):
        for field in ("id", needed):
            if not isinstance(item.get(field), str | int | float) or item[field] == "":
                raise UserError(f'{path}: entry {number} of "{key}" has no "{field}"')
        if found.setdefault(_id(item["id"]), item)[needed] != item[needed]:
            raise UserError(f'{path}: two "{key}" have the id {item["id"]}')
    return found


def _id(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(value).removesuffix(".0")


def _is_crowd_mask(item: dict[str, Any]) -> bool:
    return isinstance(item.get("segmentation"), dict) and to_flag(item.get("iscrowd"), Counter())


def _read_box(
    item: dict[str, Any], names: dict[str, str], has_crowds: bool, mended: Counter[str]
) -> Box:
    if (category := _id(item.get("category_id"))) not in names:
        raise ValueError(f"no category has its category_id {category:.40}")
    box, outline = item.get("bbox"), item.get("segmentation")
    extras = item["attributes"] if isinstance(item.get("attributes"), dict) else {}
    if isinstance(outline, list) and outline and (not box or box == [0, 0, 0, 0]):
        polygons = outline if all(isinstance(part, list) for part in outline) else [outline]
        corners = around([value for part in polygons for value in around(to_numbers(part))])
        mended[POLYGONS] += 1
    elif isinstance(box, list) and len(box) == 4:
        left, top, width, height = to_numbers(box)
        if width < 0 or height < 0:
            raise ValueError(f"its bbox {box} has a negative width or height")
        corners = [left, top, left + width, top + height]
        if abs(angle := to_number(extras.get("rotation", 0))) > 0:
            corners = around_turned(corners, angle)
            mended[TURNED] += 1
    else:
        raise ValueError("it has neither a bbox of four numbers nor a polygon")
    flags = [item.get("ignore"), extras.get("iscrowd"), extras.get("is_crowd")]
    # CVAT, which gives each shape the attribute `occluded`, marks all its masks as crowds.
    if _is_crowd_mask(item) and ("occluded" in extras or not has_crowds):
        mended["masks marked iscrowd for their encoding, read as single objects"] += 1
    else:
        flags.append(item.get("iscrowd"))
    return names[category], any(flag and to_flag(flag, mended) for flag in flags), corners
