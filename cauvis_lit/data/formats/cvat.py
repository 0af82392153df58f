"""CVAT's own XML: one file for all images, or for the tracks of a video."""

import math
import re
import xml.etree.ElementTree as ET
from collections import Counter, defaultdict

from cauvis_lit.data.class_names import case_sensitive
from cauvis_lit.data.formats import parsing, shapes
from cauvis_lit.data.formats.labels import Entry, RawSplit
from cauvis_lit.data.formats.parsing import to_number, to_numbers
from cauvis_lit.data.formats.paths import basename, key_of, parent, role_of, stem
from cauvis_lit.data.formats.tree import Tree
from cauvis_lit.errors import UserError

_HEAD = re.compile(rb"<annotations>.*<(meta|image|track)\b", re.S)


def is_cvat(tree: Tree, file: str) -> bool:
    return not tree.paired_with(file) and bool(
        _HEAD.search(parsing.read_head(tree.path(file), 1024))
    )


def read_splits(tree: Tree) -> list[RawSplit]:
    """A split for each subset of a project, or else for each file."""
    splits = []
    for file in (file for file in tree.files(".xml") if is_cvat(tree, file)):
        root = parsing.read_xml(path := tree.path(file), parsing.LIST_MIB)
        labels = root.iterfind("meta//labels/label")
        cased = case_sensitive(label.findtext("name", "").strip() for label in labels)
        subsets = defaultdict[str, list[ET.Element]](list)
        for frame in _frames(tree, file, root):
            subsets[frame.get("subset", "")].append(frame)
        own = key_of(parent(file)) + re.sub(r"^annotations?_?", "", basename(stem(file)))
        for subset, frames in subsets.items() or [("", [])]:
            splits.append(split := RawSplit(f"{own.strip('/')}/{subset}".strip("/"), path))
            folders = [f"{parent(file)}{subset}/", f"{split.name}/", parent(file)]
            with split.reading(path) as notes:
                for frame in frames:
                    with split.reading(path):  # An error costs this image alone.
                        name = frame.get("name", "").strip()
                        image = tree.path(tree.find_image(name, folders, role_of(split.name)))
                        drawn = filter(None, (_read_shape(x, name, notes) for x in frame))
                        boxes = shapes.merge_groups(list(drawn))
                        size = to_number(frame.get("width")), to_number(frame.get("height"))
                        split.entries.append(Entry(image, path, boxes, size, cased))
    return splits


def _frames(tree: Tree, file: str, root: ET.Element) -> list[ET.Element]:
    """The <image> elements. The tracks of a video are converted to such elements."""
    if not (tracks := root.findall("track")):
        return root.findall("image")
    # Tracks give only frame numbers, which identify images only within a single video.
    if "task_id" in tracks[0].attrib or root.findtext("meta//mode") == "annotation":
        advice = 'export it as "CVAT for images"'
        raise UserError(f"{tree.path(file)}: its tracks do not name their images; {advice}")
    pattern = re.compile(rf"{re.escape(key_of(parent(file)))}(?:.*/)?(frame_\d{{6}})")
    names = [match[1] for x in tree.images if (match := pattern.fullmatch(key_of(stem(x))))]
    size = {key: root.findtext(f"meta//original_size/{key}", "") for key in ("width", "height")}
    frames = {name: ET.Element("image", size, name=name) for name in names}
    for track in tracks:
        for shape in (shape for shape in track if shape.get("outside") != "1"):
            shape.attrib = track.attrib | shape.attrib
            name = f"frame_{shape.get('frame', '').zfill(6)}"
            frames.setdefault(name, ET.Element("image", size, name=name)).append(shape)
    return list(frames.values())


def _read_shape(element: ET.Element, image: str, notes: Counter[str]) -> shapes.Shape | None:
    if element.tag not in ("box", "polygon", "ellipse", "mask"):
        notes[shapes.NO_BOXES] += element.tag != "tag"
        return None
    try:
        if not (label := element.attrib["label"].strip()):
            raise ValueError("its label is empty")
        (degrees,) = to_numbers([element.get("rotation", 0)])
        corners = _corners(element, degrees)
    except KeyError as error:
        raise ValueError(f"a <{element.tag}> of {image} has no {error}") from error
    except ValueError as error:
        raise ValueError(f"a <{element.tag}> of {image}: {error}") from error
    is_box = element.tag == "box"
    notes[shapes.ROTATED if is_box else shapes.POLYGONS] += not is_box or degrees > 0
    difficult = parsing.to_flag(element.findtext("attribute[@name='difficult']"), notes)
    return shapes.Shape((label, difficult, corners), element.get("group_id"), is_box)


def _corners(element: ET.Element, degrees: float) -> shapes.Corners:
    def numbers(*keys: str) -> list[float]:
        return to_numbers([element.attrib[key] for key in keys])

    if element.tag == "box":
        return shapes.rotated_bounds(shapes.bounds(numbers("xtl", "ytl", "xbr", "ybr")), degrees)
    if element.tag == "polygon":
        return shapes.bounds(to_numbers(re.split("[,;]", element.attrib["points"])))
    if element.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    x, y, a, b = numbers("cx", "cy", "rx", "ry")
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return x - across, y - down, x + across, y + down
