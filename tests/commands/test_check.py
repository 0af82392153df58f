import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cauvis_lit.data.checks.splits import SHARED
from tests.data.exports import TRAIN, VAL, edit, export, picture, put
from tests.helpers import TINY


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def problems(found):
    return {Path(item["file"]).name: item["kind"] for item in found["problems"]}


def test_counts_by_split_domain_class_and_size(cli):
    export("voc", "night", test={"n": [("cat", 1, 1, 9, 9), ("fox", 1, 1, 9, 9)]})
    argv = "check", "--data.root", export("yolo", "d"), "--data.domains.night", "night"
    splits = json.loads(cli(*argv, "--json").out)["splits"]
    assert {name: (row["role"], row["images"], row["boxes"]) for name, row in splits.items()} == {
        "train": ("training", 4, 4),
        "val": ("source", 2, 3),
        "night": ("unseen", 1, 1),
    }
    assert splits["val"]["classes"] == {"cat": 2, "dog": 1}
    assert splits["val"]["sizes"] == {"small": 2, "medium": 1, "large": 0}
    assert splits["val"]["shorter_side"] == {"least": 12, "median": 30, "most": 48}
    assert (splits["train"]["empty_images"], splits["night"]["other_classes"]) == (1, {"fox": 1})
    assert "night: 1 boxes of other classes are left out: fox (1)" in cli(*argv).out


def test_every_error_is_listed_with_its_file(cli):
    export("yolo", "d")
    put("d/train/labels/b.txt", "0 x\n9 0.5 0.5 0.1 0.1")
    put("d/train/images/c.jpg", "no image")
    put("d/valid/images/e.jpg", Path("d/valid/images/e.jpg").read_bytes()[:-400])
    found = json.loads(cli("check", "--data.root=d", "--json", error="it has 4 errors").out)
    assert problems(found) == dict.fromkeys(["b.txt", "c.jpg", "e.jpg"], "errors")
    assert (found["usable"], found["splits"]["train"]["images"]) == (False, 2)
    printed = cli("check", "--data.root=d", error="b.txt: line 1").out
    assert all(text in printed for text in ("b.txt: line 2", "c.jpg: not an", "e.jpg: a damaged"))


def test_a_config_with_another_reader(cli, data):
    put("data/clear/Annotations/clear_train_000.xml", "<")
    Path("data/clear/JPEGImages/clear_train_001.jpg").unlink()
    put("data/foggy/JPEGImages/foggy_test_000.jpg", "")
    picture("data/foggy/JPEGImages/foggy_test_001.jpg", (8, 8))
    found = json.loads(cli("check", "-c", TINY, "--json", error="it has 3 errors").out)
    assert [row["images"] for row in found["splits"].values()] == [7, 5, 5]
    assert problems(found)["foggy_test_001.jpg"] == "boxes past the image's edge"


def test_shared_images_are_found_by_content_and_not_by_name(cli):
    export("voc", "d", train=TRAIN, valid=VAL, test={"b": VAL["e"] * 2})
    shutil.copy("d/train/d.jpg", "d/valid/e.jpg")
    picture("x.jpg")
    shutil.copy("x.jpg", "d/test/b.jpg")
    found = json.loads(cli("check", "--data.root=d", "--json").out)
    assert problems(found) == {
        "e.jpg": SHARED,
        "b.jpg": "boxes that repeat another, kept",
    }
    assert "d/train/d.jpg" in found["problems"][0]["detail"]


def test_data_that_can_only_be_scored_is_usable(cli):
    export("coco", "d", valid=VAL, test=TRAIN)
    assert "is named train" in cli("check", "--data.root=d").out


def test_no_data(cli):
    cli("check", error="--data.root DIR")
    put("d/export.zip", "")
    assert not json.loads(cli("check", "--data.root=d", "--json", error="unpack").out)["splits"]


def test_names_are_not_printed_as_markup_or_escape_codes(cli):
    export("voc", "d")
    edit("d/train/b.xml", "cat", "[red]x[/b]")
    put("d/train/\x1b[2J\udcff.jpg", "")
    printed = cli("check", "--data.root=d").out
    assert "[red]x[/b]" in printed
    assert r"\x1b[2J\udcff.jpg" in printed


def test_the_contact_sheet_shows_the_boxes(cli):
    export("voc", "d", train={"a": [("cat", 16, 24, 48, 40)]}, valid=VAL)
    Image.new("RGB", (64, 48)).save("d/train/a.jpg")
    cli("check", "--data.root=d")
    tile = np.asarray(Image.open("check-d/contact_sheet.png").convert("L"))[40:370, 16:480]
    assert np.flatnonzero(tile[230] > 90)[[0, -1]] + 8 == pytest.approx([120, 360], abs=2)


def test_neither_the_data_nor_a_users_picture_is_written_to(cli, monkeypatch):
    before = files(export("voc", "d"))
    picture("check-d/contact_sheet.png")
    theirs = files("check-d")
    for _ in range(2):
        assert "check-d/contact_sheet-2.png" in cli("check", "--data.root=d").out
    assert theirs.items() < files("check-d").items()
    cli("check", "--data.root=d", "--out=d/train/x", error="within the data")
    with monkeypatch.context() as inside:
        inside.chdir("d")
        assert "no contact sheet" in cli("check", "--data.root=.").err
    assert files("d") == before
