import json
from pathlib import Path

import pytest

from cauvis_lit.errors import UserError
from tests.data.exports import TRAIN, VAL, picture, put, read


def shape(kind, *points, label="dog", group=None):
    return {"label": label, "points": points, "group_id": group, "shape_type": kind}


def save(file, shapes, image):
    content = {"version": "5.4.1", "flags": {}, "shapes": shapes, "imagePath": image}
    put(file, json.dumps(content | {"imageData": None, "imageHeight": 48, "imageWidth": 64}))


@pytest.fixture(autouse=True)
def _export(_isolated):
    for split, labels in (("train", TRAIN), ("val", VAL)):
        for name, boxes in labels.items():
            picture(f"d/{split}/{name}.jpg")
            # A rectangle's corners are in the order in which they were clicked.
            shapes = [shape("rectangle", (c, b), (a, d), label=kind) for kind, a, b, c, d in boxes]
            save(f"d/{split}/{name}.json", shapes, "stale.jpg")


def test_a_file_finds_its_image_by_its_own_name_or_by_the_stated_one():
    Path("d/val/e.json").unlink()
    save("d/val/json/7.json", [shape("rectangle", (10, 11), (40, 42))], "..\\e.jpg")
    assert read() == {"train": TRAIN, "val": VAL}


@pytest.mark.parametrize(
    "shapes",
    [
        [shape("circle", (20, 20), (26, 28))],
        [shape("mask", (10, 10), (30, 30)), shape("point", (1, 1)), shape("line", (1, 1), (5, 5))],
        [
            shape("polygon", (10, 10), (12, 10), (12, 12), group=0),
            shape(None, (20, 20), (30, 20), (30, 30), group=0),
            shape("polygon", (1, 1), (5, 1), (5, 5), label="__ignore__"),
        ],
    ],
)
def test_each_object_gives_the_box_around_it(shapes):
    save("d/val/e.json", shapes, "e.jpg")
    assert read()["val"]["e"] == [("dog", 10, 10, 30, 30)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "broken JSON"),
        ("{}", 'it has no "shapes"'),
        ('{"shapes": [{"points": []}]}', 'shape 1: it has no "label"'),
        ('{"shapes": [{"label": "a", "points": [1]}]}', 'shape 1: its "points" are not'),
    ],
)
def test_a_broken_file_is_named_with_its_cause(text, cause):
    put("d/val/e.json", text)
    with pytest.raises(UserError, match=f"e.json: {cause}"):
        read()
