import json
from pathlib import Path

import pytest

from cauvis_lit.errors import UserError
from tests.data.exports import BOTH, NAMES, TRAIN, VAL, edit, export, put, read, said, yolo

CLEAN = {"train": TRAIN, "val": VAL}
DOG = VAL["e"]


def notes(ids):
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    put("d/notes.json", json.dumps({"categories": categories, "info": {}}))


def everything():
    return {name: boxes for split in read().values() for name, boxes in split.items()}


@pytest.mark.parametrize("classes", ["cat\nunused\ndog", None])
def test_label_studios_ids_are_in_its_notes(classes):
    yolo("d/images", "d/labels", BOTH, names=["dog", "", "", "cat"])
    notes({"cat": 3, "unused": 7, "dog": 0})
    if classes:
        put("d/classes.txt", classes)
    assert everything() == BOTH
    put("d/data.yaml", "names: [cat, unused, dog]")
    with pytest.raises(UserError, match=r"notes\.json: data\.yaml names other classes"):
        read()


def test_classes_may_be_renamed_where_the_ids_are_in_order():
    yolo("d/images", "d/labels", BOTH)
    notes({"a": 0, "b": 1, "c": 2})
    put("d/classes.txt", "\n".join(NAMES))
    assert everything() == BOTH


def with_more(more, keys=""):
    """One box, from (16, 12) to (48, 36), with more numbers after it."""
    export("yolo", "d")
    put("d/valid/labels/e.txt", more if more[1] == " " else f"0 0.5 0.5 0.5 0.5 {more}")
    edit("d/data.yaml", "nc:", f"{keys}\nnc:")
    return read()["val"]["e"]


@pytest.mark.parametrize(
    ("more", "keys"),
    [
        ("0.4 0.4 2 0.6 0.6 2", ""),
        ("0.4 0.4 1 0.0 0.0 0", ""),
        ("0.4 0.4 2.000000", ""),
        ("0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]"),
        ("0 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75", ""),
        ("0 0.5 0.5 0.75 0.75 0.25 0.25", "task: segment"),
    ],
)
def test_keypoints_and_polygons_are_told_apart(more, keys):
    assert with_more(more, keys) == [("dog", 16, 12, 48, 36)]


def test_keypoints_without_flags_need_their_shape():
    with pytest.raises(UserError, match=r"e\.txt: its lines could be .* kpt_shape: \[2, 2\]"):
        with_more("0.3 0.3 0.7 0.6")


def with_label_at(image, label):
    export("yolo", "d", train=TRAIN | {image: DOG}, valid=VAL)
    Path("d/train", label).parent.mkdir(exist_ok=True)
    Path(f"d/train/labels/{image}.txt").rename(Path("d/train", label))
    return read()["train"]


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("my dog", "my%20dog"),
        ("my dog", "3fa9c1d2-my_dog"),
        ("3fa9c1d2__x", "x"),
        ("x", "x.txt"),
        ("x", "x "),
        ("007", "7"),
    ],
)
def test_a_differently_spelt_label_file_finds_its_image(image, label):
    assert with_label_at(image, f"labels/{label}.txt") == TRAIN | {image: DOG}


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("x", "labels/x (1).txt"),
        ("img_7", "labels/photo7.txt"),
        ("x_small", "labels/x.txt"),
    ],
)
def test_an_image_whose_labels_may_be_misnamed_is_not_a_background(image, label):
    assert with_label_at(image, label) == TRAIN
    assert f"{image}.jpg: train/{label}" in said()


def test_an_unrelated_orphan_leaves_a_background_alone():
    assert with_label_at("img_7", "labels/img_8.txt") == TRAIN | {"img_7": []}


@pytest.mark.parametrize("folder", ["images", "my photos/{}", "."])
def test_cvats_labels_with_the_images_in_another_folder(folder):
    for name, labels in (("train", TRAIN), ("Validation", VAL)):
        own = f"obj_{name}_data"
        yolo(f"d/{folder.format(name)}", f"d/{own}", labels, f"d/{name}.txt", f"data/{own}/")
    put("d/obj.names", "\n".join(NAMES))
    assert read() == CLEAN
    for name in ("train", "Validation"):
        Path(f"d/{name}.txt").unlink()
    assert read() == CLEAN


def test_labels_in_a_folder_of_any_name_and_splits_without_class_names():
    for name, labels in (("a", TRAIN), ("b", VAL)):
        yolo(f"d/{name}", "d/boxes", labels)
    put("d/classes.txt", "\n".join(NAMES))
    put("d/data.yaml", "train: a\nval: b\nnc: 3")
    assert read() == CLEAN


def test_an_image_with_labels_in_another_format_is_not_a_background():
    export("yolo", "d")
    Path("d/train/labels/c.txt").unlink()
    put("d/train/images/c.json", '{"shapes": [{"label": "dog"}]}')
    assert "c" not in read()["train"]
    assert "c.jpg: train/images/c.json" in said()


def test_files_that_only_share_an_images_name_change_nothing():
    export("yolo", "d")
    Path("d/train/labels/c.txt").unlink()
    put("d/train/images/c.json", '{"exposure": 0.01}')
    put("d/train/images/b.pgm", b"P5 1 1 255\n\0")
    assert read() == CLEAN
    assert "b.pgm" in said()


def test_commas_separate_numbers_that_have_points():
    export("yolo", "d")
    put("d/valid/labels/e.txt", "0 0.25,0.25 0.5,0.25 0.5,0.5 0.25,0.5")
    assert read()["val"]["e"] == [("dog", 16, 12, 32, 24)]


def with_class_file(text, ids):
    """The class name that each of these ids gets."""
    labels = {f"p{id}": [(id, 1, 1, 9, 9)] for id in ids}
    yolo("d/images", "d/labels", labels | {"background": []}, names=range(99))
    put("d/classes.txt", text)
    found = everything()
    return {id: found[f"p{id}"][0][0] for id in ids}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("cat\n\ndog\nfox", {0: "cat", 1: "dog", 2: "fox"}),
        ("cat\n\ndog\nfox", {0: "cat", 2: "dog", 3: "fox"}),
        ("\r\n# my pets\r\ncat\r\r\ndog\r\n\r\n", {0: "cat", 1: "dog"}),
        ("names:\ncat\ndog", {0: "cat"}),
        ("1 dog\n0 cat", {0: "cat", 1: "dog"}),
        ("0: cat\n\n2: 'big dog'\n3: fox", {0: "cat", 2: "big dog"}),
        ("id,name\n1,cat\n2,dog", {1: "cat", 2: "dog"}),
        ('"id","name",\n"1","cat",\n"0","dog",', {0: "dog", 1: "cat"}),
        ("1,cat\n2,dog", {0: "cat", 1: "dog"}),
        ("dog\t1\ncat\t0", {0: "cat", 1: "dog"}),
        ("1 euro\n2 euro\n5 euro", {1: "2 euro", 2: "5 euro"}),
        ("grade 1\ngrade 0", {0: "grade 1", 1: "grade 0"}),
        ("Boeing 737\nAirbus 320", {0: "Boeing 737", 1: "Airbus 320"}),
        ("label\n#\n7", {0: "label", 1: "#", 2: "7"}),
    ],
)
def test_blank_lines_and_ids_in_a_class_file(text, names):
    assert with_class_file(text, list(names)) == names


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("My pets\n0 cat\n1 dog", [0]),
        ("0,cat\n1,dog\n1,fox", [0]),
        ("cat\n\ndog\nfox", [0, 2]),
        ("cat\n\ndog", [0, 1, 2]),
        ("1 cat\n2 dog", [1]),
    ],
)
def test_an_ambiguous_class_file_is_refused(text, ids):
    with pytest.raises(UserError, match=r"classes\.txt: its blank lines, .* leave unclear"):
        with_class_file(text, ids)


def test_label_studios_notes_decide_for_names_that_begin_with_numbers():
    notes({"2 dog": 0, "1 cat": 1})
    assert with_class_file("1 cat\n2 dog", [0, 1]) == {0: "2 dog", 1: "1 cat"}
