"""A domain's worst images. The page draws the boxes in HTML, so that their labels stay text."""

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
from cauvis_lit.ground_truth import GroundTruth
from cauvis_lit.structures import BACKGROUND, Detections

_SIDES = 960, 720, 540, 400, 300, 200  # Tried in turn until the JPEG fits its budget.
_MAX_BOXES = 80  # Per image.
_LABEL_SIZE = 30, 12  # A label's width and height, in per cent of a thumbnail.


class Box(NamedTuple):
    kind: str  # correct, missed, false or misclassified
    text: str
    xywh: list[float]  # Left, top, width and height, in per cent of the image.
    shown: str  # When its text is shown: always, enlarged or hovered.


class Picture(NamedTuple):
    name: str
    counts: Counter[str]  # All of the image's boxes, by kind.
    boxes: list[Box]  # The boxes to draw: errors first, then by size.
    jpeg: str = ""  # In base64.
    size: tuple[int, int] = 0, 0
    problem: str = ""  # Why there is no image.


def make_picture(split: Split, outcomes: Outcomes, classes: Sequence[str], budget: int) -> Picture:
    """One image's outcomes, with a JPEG of about `budget` bytes that has no metadata."""
    path = split.path(int(outcomes.images[0]))
    actual, predicted = outcomes.actual, outcomes.predicted
    cases = [actual == predicted, predicted == BACKGROUND, actual == BACKGROUND]
    kinds = np.select(cases, ["correct", "missed", "false"], "misclassified").tolist()
    try:
        image = Image.fromarray(read_image(path))
    except UserError as error:  # It was deleted or changed after it was scored.
        return Picture(path.name, Counter(kinds), [], problem=str(error).removeprefix(f"{path}: "))
    corners = (100 * outcomes.boxes / np.tile(image.size, 2)).clip(0, 100)
    xywh = np.hstack([corners[:, :2], (corners[:, 2:] - corners[:, :2]).clip(min=0)])
    boxes, rows = [], np.lexsort([-xywh[:, 2:].prod(1), actual == predicted])[:_MAX_BOXES]
    shown = dict.fromkeys(_without_overlap(3 * xywh, rows), "enlarged")
    shown |= dict.fromkeys(_without_overlap(xywh, rows[actual[rows] != predicted[rows]]), "always")
    duplicates = _duplicates(outcomes)
    for row in rows:
        kind, name = kinds[row], classes[actual[row]]
        text = f"{classes[predicted[row]]} {outcomes.scores[row]:.2f}"
        if kind == "missed":
            text = name
        elif kind == "misclassified":
            text += f", is {name}"
        elif kind == "false" and duplicates[row]:  # Otherwise it looks like a true positive.
            text += ", a duplicate"
        boxes.append(Box(kind, text, xywh[row].round(1).tolist(), shown.get(row, "hovered")))
    for side in _SIDES:
        image.thumbnail((side, side))
        image.save(file := io.BytesIO(), "JPEG", quality=75, optimize=True)
        if file.tell() <= budget:
            break
    jpeg = base64.b64encode(file.getvalue()).decode()
    return Picture(path.name, Counter(kinds), boxes, jpeg, image.size)


def _duplicates(outcomes: Outcomes) -> np.ndarray:
    """Whether each overlaps a true positive of its class. Labels serve as the image indices."""
    correct = outcomes.take(outcomes.actual == outcomes.predicted)
    correct = correct.take(np.argsort(correct.predicted))
    detections = Detections(outcomes.predicted, outcomes.boxes, outcomes.predicted, outcomes.scores)
    truth = GroundTruth(correct.predicted, correct.boxes, correct.predicted, correct.actual < 0)
    return best_boxes(detections, truth) >= 0


def _without_overlap(xywh: np.ndarray, rows: np.ndarray) -> list[int]:
    """The rows whose labels would not cover the label of an earlier row."""
    chosen: list[int] = []
    for row in rows.tolist():
        if (abs(xywh[chosen, :2] - xywh[row, :2]) > _LABEL_SIZE).any(1).all():
            chosen.append(row)
    return chosen
