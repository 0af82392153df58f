import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cauvis_lit.data.checks.splits import SHARED
from cauvis_lit.errors import UserError
from cauvis_lit.training.data_settings import data_only
from cauvis_lit.training.settings import Settings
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


def test_it_imports_nothing_heavy():
    put("mine.yaml", "base: custom_base\ndata: {classes: [dog]}")
    argv = "check", "-c", "mine.yaml", "--data.root", export("voc", "d", train=TRAIN), "--json"
    command = [sys.executable, "-X", "importtime", "-m", "cauvis_lit", *argv]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["classes"] == ["dog"]
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"albumentations", "lightning", "matplotlib", "timm", "torch"}


@pytest.mark.parametrize(
    ("config", "option"),
    [
        ("custom_small", "--data.reader.skip_broken=true"),
        ("demo", "--data.domains.night=~/night"),
        ("sdgod", "--data.reader=AnyFormat"),
        ("mini_detr", "--data.classes=[a, 7]"),
    ],
)
def test_it_reads_the_data_settings_as_fit_does(config, option):
    quick, full = data_only([config], [option]), Settings([config], [option]).data()
    assert pickle.dumps(quick.reader) == pickle.dumps(full.reader)
    keys = vars(quick).keys() - {"reader", "seen_before", "limits", "transforms"}
    assert {key: vars(quick)[key] for key in keys} == {key: vars(full)[key] for key in keys}


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("data: {rot: d}", "--data.root=d"),
        ("data: {reader: {skip_brokn: true}}", "--data.root=d"),
        ("data: {transforms: [Afine]}", "--data.root=d"),
        ("data: 3", "--data.root=d"),
        ("model: {lrr: 1}", "--data.root=d"),
        ("data: {root: d}", "--data.clases=[a]"),
        ("data: {root: d}", "--data.batch_size=0"),
        ("data: {root: d}", "--data.reader=cauvis_lit.data.Voc"),
        ("data: {root: d}", "--model.head.querys=3"),
        ("data: {root: d}", "--start_from=absent.ckpt"),
    ],
)
def test_a_bad_setting_gets_the_error_that_fit_gives(text, option, cli):
    put("mine.yaml", f"base: custom_small\n{text}")
    with pytest.raises(UserError) as expected:
        Settings(["mine.yaml"], [option]).data()
    cli("check", "-c", "mine.yaml", option, error=str(expected.value))
