"""CVAT's own XML: one file for all images, or for the tracks of a video."""

import math
import re
import xml.etree.ElementTree as ET
from collections import Counter, defaultdict
from collections.abc import Iterator

from cauvis_lit.data.checks.problems import ERROR, Problem, counted
from cauvis_lit.data.class_names import case_sensitive
from cauvis_lit.data.formats.labels import Entry, Shape, boxes_of
from cauvis_lit.data.formats.parsing import (
    LIST_MIB,
    NO_BOXES,
    POLYGONS,
    TURNED,
    around,
    around_turned,
    read_opening,
    read_xml,
    to_flag,
    to_number,
    to_numbers,
)
from cauvis_lit.data.formats.tree import Part, Tree, parent, place, role_of, stem
from cauvis_lit.errors import UserError

_Frame = tuple[ET.Element, list[ET.Element]]  # An <image>, and its shapes.


def find_cvat(tree: Tree, problems: list[Problem]) -> list[Part]:
    """A split for each subset of a project, or else for each file."""
    parts = []
    for file in cvat_files(tree):
        root, subsets = read_xml(tree.path(file), LIST_MIB), defaultdict[str, list[_Frame]](list)
        labels = root.iterfind("meta//labels/label")
        cased = case_sensitive(label.findtext("name", "").strip() for label in labels)
        for image, shapes in _frames(tree, file, root):
            subsets[image.get("subset", "")].append((image, shapes))
        own = place(parent(file)) + re.sub(r"^annotations?_?", "", stem(file[len(parent(file)) :]))
        for subset, frames in subsets.items() or [("", [])]:
            name = f"{own.strip('/')}/{subset}".strip("/")
            homes = [f"{parent(file)}{subset}/", f"{name}/", parent(file)]
            parts.append(Part(name, tree.path(file), _read(tree, file, frames, homes, cased)))
    return parts


def cvat_files(tree: Tree) -> list[str]:
    files = [file for file in tree.files(".xml") if not tree.has_image(file)]
    opening = re.compile(rb"<annotations>.*<(meta|image|track)\b", re.S)
    return [file for file in files if opening.search(read_opening(tree.path(file), 1024))]


def _frames(tree: Tree, file: str, root: ET.Element) -> list[_Frame]:
    if not (tracks := root.findall("track")):
        return [(image, list(image)) for image in root.iterfind("image")]
    # Tracks give only frame numbers, which name the images of a single video alone.
    if "task_id" in tracks[0].attrib or root.findtext("meta//mode") == "annotation":
        raise UserError(
            f"{tree.path(file)}: its tracks do not name their images; "
            'export it as "CVAT for images"'
        )
    start = place(parent(file))
    names = (place(stem(image)) for image in tree.images)
    found = (re.fullmatch(rf"{re.escape(start)}(?:.*/)?(frame_\d{{6}})", name) for name in names)
    frames: dict[str, list[ET.Element]] = {match[1]: [] for match in found if match}
    for track in tracks:
        for shape in track:
            if shape.get("outside") != "1":
                shape.attrib = track.attrib | shape.attrib
                frames.setdefault(f"frame_{shape.get('frame', '').zfill(6)}", []).append(shape)
    size = {key: root.findtext(f"meta//original_size/{key}", "") for key in ("width", "height")}
    return [(ET.Element("image", size, name=name), shapes) for name, shapes in frames.items()]


def _read(
    tree: Tree, file: str, frames: list[_Frame], homes: list[str], cased: frozenset[str]
) -> Iterator[Entry | Problem]:
    path, mended = tree.path(file), Counter[str]()
    for frame, elements in frames:
        name = frame.get("name", "").strip()
        try:
            image = tree.image(name, homes, role_of(homes[1]))
            shapes = [_read_shape(element, name, mended) for element in elements]
        except ValueError as error:
            yield Problem(ERROR, path, str(error))
        else:
            stated = to_number(frame.get("width")), to_number(frame.get("height"))
            yield Entry(tree.path(image), path, boxes_of(filter(None, shapes)), stated, cased)
    yield from counted(mended, path)


def _read_shape(element: ET.Element, image: str, mended: Counter[str]) -> Shape | None:
    if element.tag not in ("box", "polygon", "ellipse", "mask"):
        mended[NO_BOXES] += element.tag != "tag"
        return None
    try:
        corners, label = _corners(element), element.attrib["label"].strip()
    except KeyError as error:
        raise ValueError(f"a <{element.tag}> of {image} has no {error}") from error
    except ValueError as error:
        raise ValueError(f"a <{element.tag}> of {image}: {error}") from error
    is_box = element.tag == "box"
    mended[TURNED if is_box else POLYGONS] += not is_box or to_number(element.get("rotation")) > 0
    difficult = to_flag(element.findtext("attribute[@name='difficult']"), mended)
    return Shape((label, difficult, corners), element.get("group_id"), is_box)


def _corners(element: ET.Element) -> list[float]:
    def numbers(*keys: str) -> list[float]:
        return to_numbers([element.attrib[key] for key in keys])

    if not element.attrib["label"].strip():
        raise ValueError("its label is empty")
    (degrees,) = to_numbers([element.get("rotation", 0)])
    if element.tag == "box":
        return around_turned(around(numbers("xtl", "ytl", "xbr", "ybr")), degrees)
    if element.tag == "polygon":
        return around(to_numbers(re.split("[,;]", element.attrib["points"])))
    if element.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return [left, top, left + width, top + height]
    x, y, a, b = numbers("cx", "cy", "rx", "ry")
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return [x - across, y - down, x + across, y + down]
