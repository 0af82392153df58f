"""Reads a YOLO label file: a line for each box, polygon, or box with keypoints."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from cauvis_lit.data.formats import parsing, shapes
from cauvis_lit.data.formats.yolo_names import ClassFile
from cauvis_lit.errors import UserError

_ROW = re.compile(rb"(?m)^\W*\d[\d.]*([ \t,;]+-?\.?\d[\d.e-]*){4}")


def is_label_file(path: str) -> bool:
    return path.lower().endswith(".txt") and bool(_ROW.search(parsing.read_head(path, 256)))


def read_rows(path: str) -> list[list[str]]:
    """The fields of each line."""
    rows = []
    for line in parsing.read_text(path, parsing.ANNOTATION_MIB).splitlines():
        line = line.partition("#")[0].strip()
        if "," in line or ";" in line:
            # A comma within a field is a decimal comma, unless the field has a point already.
            fields = re.sub(r";|,\s|,$", " ", line).split()
            line = " ".join(x.replace(",", " " if "." in x else ".") for x in fields)
        rows.append(line.split())
    return rows


def read_box(
    row: list[str], classes: ClassFile | None, keypoints: bool, notes: Counter[str]
) -> shapes.Box | None:
    if not row:
        return None
    label = parsing.to_number(row[0])
    if not (label >= 0 and label.is_integer()):
        raise ValueError(f"{row[0]!r:.40} is not a class id")
    if classes and int(label) not in classes.names:
        raise ValueError(f"{classes.file} has no class {label:g}; they count from 0")
    values = parsing.to_numbers(row[1:])
    if len(values) == 5 or (len(values) > 5 and keypoints):
        notes["boxes followed by a score, track or keypoints, which are not read"] += 1
        del values[4:]
    if len(values) == 4:
        x, y, width, height = values
        if width < 0 or height < 0:
            raise ValueError("the width or height is negative")
        corners: shapes.Corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) > 4 and len(values) % 2 == 0:
        corners = shapes.bounds(values)
        notes[shapes.POLYGONS] += 1
    else:
        raise ValueError(f"{len(row)} numbers, where a box has 5 and a polygon 7, 9 and so on")
    if max(values) >= 2:
        raise ValueError(f"{max(values):g} is not a fraction of the image's size; is it in pixels?")
    return classes.names[int(label)] if classes else str(int(label)), False, corners


def have_keypoints(paths: Iterable[str]) -> bool:
    """Whether the long lines of these files are boxes with keypoints, rather than polygons."""
    rows, first = [], ""
    for path in paths:
        with suppress(UserError, ValueError):
            rows += [np.array(parsing.to_numbers(row[1:])) for row in read_rows(path) if row[6:]]
            first = first or (path if rows else "")
    if not rows:
        return False
    flags = [row[6::3] if len(row) % 3 == 1 else [-1] for row in rows]
    if np.isin(visibility := np.concatenate(flags), (0, 1, 2)).all():
        return bool(2 in visibility or np.mean([_fits_keypoints(row, 3) for row in rows]) > 0.8)
    for size in (3, 2) if len(set(map(len, rows))) == 1 else ():
        if np.mean([_fits_keypoints(row, size) for row in rows]) > 0.8:
            raise UserError(
                f"{first}: its lines could be polygons, or boxes with keypoints. Say which in "
                f"data.yaml, by task: segment or by kpt_shape: {[(len(rows[0]) - 4) // size, size]}"
            )
    return False


def _fits_keypoints(row: np.ndarray, size: int) -> bool:
    """Whether the row can be a box within the image, around points of `size` numbers each."""
    if (len(row) - 4) % size:
        return False
    centre, sides, points = row[:2], row[2:4], row[4:].reshape(-1, size)[:, :2]
    points = points[(points > 0).any(1)]
    if (abs(centre - 0.5) + sides / 2 > 0.55).any() or (abs(points - centre) > 0.65 * sides).any():
        return False
    if len(row) % 2:
        return True
    # Polygons in the middle of the image pass too, so rule out closed, rectangular and small ones.
    corners = row.reshape(-1, 2)
    is_closed = (corners[0] == corners[-1]).all()
    is_rotated_box = len(corners) == 4 and abs([1, -1, 1, -1] @ corners).max() < 0.002
    return not (is_closed or is_rotated_box or (np.ptp(corners, axis=0) < sides / 2).all())
