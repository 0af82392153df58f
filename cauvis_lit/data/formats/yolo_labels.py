"""Reads a YOLO label file: a line for each box, polygon, or box with keypoints."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from cauvis_lit.data.checks.problems import ERROR, Problem, counted
from cauvis_lit.data.formats.labels import Box, Entry
from cauvis_lit.data.formats.parsing import (
    ANNOTATION_MIB,
    POLYGONS,
    around,
    read_opening,
    read_text,
    to_number,
    to_numbers,
)
from cauvis_lit.data.formats.yolo_names import Legend
from cauvis_lit.errors import UserError

_ROW = re.compile(rb"(?m)^\W*\d[\d.]*([ \t,;]+-?\.?\d[\d.e-]*){4}")


def is_label_file(path: str) -> bool:
    return path.lower().endswith(".txt") and bool(_ROW.search(read_opening(path, 256)))


def read_labels(
    path: str, image: str, legend: Legend | None, keypoints: bool
) -> Iterator[Entry | Problem]:
    boxes, errors, mended = [], list[Entry | Problem](), Counter[str]()
    try:
        for number, words in _rows(path):
            try:
                boxes.append(_read_box(words, legend, keypoints, mended))
            except ValueError as error:
                errors.append(Problem(ERROR, path, f"line {number}: {error}"))
    except UserError as error:
        errors.append(Problem.error(error))
    yield from errors or [Entry(image, path, boxes, cased=legend.cased if legend else frozenset())]
    yield from counted(mended, path)


def have_keypoints(paths: Iterable[str]) -> bool:
    """Whether the long lines of these files are boxes with keypoints, and not polygons."""
    rows, first = [], ""
    for path in paths:
        with suppress(UserError, ValueError):
            rows += [np.array(to_numbers(words[1:])) for _, words in _rows(path) if words[6:]]
            first = first or (path if rows else "")
    if not rows:
        return False
    flags = [row[6::3] if len(row) % 3 == 1 else [-1] for row in rows]
    if np.isin(visibility := np.concatenate(flags), (0, 1, 2)).all():
        return bool(2 in visibility or np.mean([_fits(row, 3) for row in rows]) > 0.8)
    for size in (3, 2) if len(set(map(len, rows))) == 1 else ():
        if np.mean([_fits(row, size) for row in rows]) > 0.8:
            shape = [(len(rows[0]) - 4) // size, size]
            raise UserError(
                f"{first}: its lines could be polygons, or boxes with keypoints. "
                f"Say which in data.yaml, by task: segment or by kpt_shape: {shape}"
            )
    return False


def _fits(row: np.ndarray, size: int) -> bool:
    """Whether it can be a box in the image around points of `size` numbers each."""
    if (len(row) - 4) % size:
        return False
    centre, sides, points = row[:2], row[2:4], row[4:].reshape(-1, size)[:, :2]
    points = points[(points > 0).any(1)]
    if (abs(centre - 0.5) + sides / 2 > 0.55).any() or (abs(points - centre) > 0.65 * sides).any():
        return False
    if len(row) % 2:
        return True
    # So does a small polygon in the middle, above all a closed one or a turned box.
    corners = row.reshape(-1, 2)
    is_closed = (corners[0] == corners[-1]).all()
    is_turned = len(corners) == 4 and abs([1, -1, 1, -1] @ corners).max() < 0.002
    return not (is_closed or is_turned or (np.ptp(corners, axis=0) < sides / 2).all())


def _rows(path: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(read_text(path, ANNOTATION_MIB).splitlines(), 1):
        line = line.partition("#")[0].strip()
        if "," in line or ";" in line:
            # Within a field a comma is a decimal one, unless that has a point already.
            fields = re.sub(r";|,\s|,$", " ", line).split()
            line = " ".join(x.replace(",", " " if "." in x else ".") for x in fields)
        if words := line.split():
            yield number, words


def _read_box(
    words: list[str], legend: Legend | None, keypoints: bool, mended: Counter[str]
) -> Box:
    label = to_number(words[0])
    if not (label >= 0 and label.is_integer()):
        raise ValueError(f"{words[0]!r:.40} is not a class's number")
    name = legend.names.get(int(label)) if legend else str(int(label))
    if name is None:
        raise ValueError(f"{legend and legend.file} has no class {label:g}; they count from 0")
    values = to_numbers(words[1:])
    if len(values) == 5 or (len(values) > 5 and keypoints):
        mended["boxes followed by a score, track or keypoints, which are not read"] += 1
        del values[4:]
    if len(values) == 4:
        x, y, width, height = values
        if width < 0 or height < 0:
            raise ValueError("the width or height is negative")
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) > 4 and len(values) % 2 == 0:
        corners = around(values)
        mended[POLYGONS] += 1
    else:
        raise ValueError(f"{len(words)} numbers, where a box has 5 and a polygon 7, 9 and so on")
    if max(values) >= 2:
        raise ValueError(f"{max(values):g} is no fraction of the image's size; is it in pixels?")
    return name, False, corners
