"""A domain's worst images. The page lays the boxes over them, so that their names stay text."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from cauvis_lit.data import Split
from cauvis_lit.data.images import read_image
from cauvis_lit.errors import UserError
from cauvis_lit.evaluation.analysis import Outcomes
from cauvis_lit.evaluation.voc import best_boxes
from cauvis_lit.structures import BACKGROUND, Detections, GroundTruth

_SIDES = 960, 720, 540, 400, 300, 200  # The first at which the file is small enough.
_BOXES = 80  # Of one image.
_ROOM = 30, 12  # That a name takes across and down a small picture, in per cent.


class Box(NamedTuple):
    kind: str  # right, missed, false or mistaken
    text: str
    place: list[float]  # Left, top, width and height, in per cent of the image.
    named: str  # When there is room for its text: always, enlarged or pointed.


class Picture(NamedTuple):
    name: str
    counts: Counter[str]  # Of all its boxes, by kind.
    boxes: list[Box]  # Those that are drawn: errors first, and the larger first.
    jpeg: str = ""  # In base64.
    size: tuple[int, int] = 0, 0
    problem: str = ""  # Why there is no image.


def make_picture(split: Split, outcomes: Outcomes, classes: Sequence[str], budget: int) -> Picture:
    """One image's outcomes, with a copy of it in about `budget` bytes and without its metadata."""
    path, true, found = split.path(int(outcomes.images[0])), outcomes.true, outcomes.found
    cases = [true == found, found == BACKGROUND, true == BACKGROUND]
    kinds = np.select(cases, ["right", "missed", "false"], "mistaken").tolist()
    try:
        image = Image.fromarray(read_image(path))
    except UserError as error:  # It has gone or changed since it was scored.
        return Picture(path.name, Counter(kinds), [], problem=str(error).removeprefix(f"{path}: "))
    corners = (100 * outcomes.boxes / np.tile(image.size, 2)).clip(0, 100)
    places = np.hstack([corners[:, :2], (corners[:, 2:] - corners[:, :2]).clip(min=0)])
    boxes, rows = [], np.lexsort([-places[:, 2:].prod(1), true == found])[:_BOXES]
    named = dict.fromkeys(_with_room(3 * places, rows), "enlarged")
    named |= dict.fromkeys(_with_room(places, rows[true[rows] != found[rows]]), "always")
    repeats = _repeats(outcomes)
    for row in rows:
        kind, actual = kinds[row], classes[true[row]]
        text = actual if kind == "missed" else f"{classes[found[row]]} {outcomes.scores[row]:.2f}"
        if kind == "mistaken":
            text += f", is {actual}"
        elif kind == "false" and repeats[row]:  # It would look like a right one in red.
            text += ", a repeat"
        boxes.append(Box(kind, text, places[row].round(1).tolist(), named.get(row, "pointed")))
    for side in _SIDES:
        image.thumbnail((side, side))
        image.save(file := io.BytesIO(), "JPEG", quality=75, optimize=True)
        if file.tell() <= budget:
            break
    jpeg = base64.b64encode(file.getvalue()).decode()
    return Picture(path.name, Counter(kinds), boxes, jpeg, image.size)


def _repeats(outcomes: Outcomes) -> np.ndarray:
    """Whether each lies on a right detection of its class. Labels stand in for the images."""
    right = outcomes.take(outcomes.true == outcomes.found)
    right = right.take(np.argsort(right.found))
    found = Detections(outcomes.found, outcomes.boxes, outcomes.found, outcomes.scores)
    return (
        best_boxes(found, GroundTruth(right.found, right.boxes, right.found, right.true < 0)) >= 0
    )


def _with_room(places: np.ndarray, rows: np.ndarray) -> list[int]:
    """Those of these boxes whose names would not cover an earlier one's."""
    chosen: list[int] = []
    for row in rows.tolist():
        if (abs(places[chosen, :2] - places[row, :2]) > _ROOM).any(1).all():
            chosen.append(row)
    return chosen
