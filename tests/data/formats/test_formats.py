import re
from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import Image

from cauvis_lit.errors import UserError
from cauvis_lit.utils.outputs import OutputFolder
from tests.data.exports import (
    BOTH,
    NAMES,
    TRAIN,
    VAL,
    H,
    W,
    coco,
    edit,
    export,
    load,
    picture,
    put,
    read,
    said,
    voc,
    yolo,
)

CLEAN = {"train": TRAIN, "val": VAL}
FORMATS = pytest.mark.parametrize("kind", ["voc", "coco", "yolo"])
LINES = "\n".join(NAMES)
NUMBERED = "names:\n" + "".join(f"  {n}: {name}\n" for n, name in enumerate(NAMES))
XML, JSON, TXT = "d/valid/e.xml", "d/valid/_annotations.coco.json", "d/valid/labels/e.txt"


def cvat_voc(name, labels):
    voc("d/JPEGImages", "d/Annotations", labels, f"d/ImageSets/Main/{name}.txt")
    put(f"d/ImageSets/Main/cat_{name}.txt", "b  1\nc -1")
    put(f"d/ImageSets/Segmentation/{name}.txt", "b")
    put("d/labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,2,3::")


def cvat_coco(name, labels):
    coco(f"d/images/{name}", f"d/annotations/instances_{name}.json", labels)


def cvat_yolo(name, labels):
    folder = f"obj_{name}_data"
    yolo(f"d/{folder}", f"d/{folder}", labels, f"d/{name}.txt", f"data/{folder}/")
    put("d/obj.names", LINES)
    put("d/obj.data", "classes = 3\ntrain = data/train.txt\nnames = data/obj.names")


def cvat_ultralytics(name, labels):
    yolo(f"d/images/{name}", f"d/labels/{name}", labels, f"d/{name}.txt", f"data/images/{name}/")
    lists = "".join(f"{path.stem}: {path.name}\n" for path in Path("d").glob("*.txt"))
    put("d/data.yaml", f"path: .\n{lists}{NUMBERED}")


def coco_itself(name, labels):
    coco(f"d/{name}2017", f"d/annotations/instances_{name}2017.json", labels)
    put(f"d/annotations/captions_{name}2017.json", '{"images": [], "annotations": [{}]}')


def coco_in_one_folder(name, labels):
    coco("d/photos", f"d/pets_{name}.json", labels, "C:\\Users\\me\\export\\")


def ultralytics(name, labels):
    yolo(f"d/images/{name}", f"d/labels/{name}", labels)
    put(
        "d/pets.yaml",
        f"path: ../datasets/x\ntrain: images/train\nval: images/Validation\ntest:\n{NUMBERED}",
    )


def ultralytics_from_windows(name, labels):
    yolo(f"d/x/{name}/images", f"d/x/{name}/labels", labels)
    put(
        "d/x/data.yaml",
        f"train: D:\\x\\train\\images\nval: [/home/me/Validation/images/]\n{NUMBERED}",
    )


def darknet(name, labels):
    yolo(f"d/{name}", f"d/{name}", labels)
    put(f"d/{name}/_darknet.labels", LINES)


def studio_voc(_, labels):
    voc("d/images", "d/Annotations", labels)


def studio_coco(_, labels):
    coco("d/images", "d/result.json", labels, "../../label-studio/media/upload/1/")


def studio_yolo(_, labels):
    yolo("d/images", "d/labels", labels)
    put("d/classes.txt", LINES)
    put("d/notes.json", '{"categories": [{"id": 0, "name": "dog"}], "info": {}}')


CVAT = [cvat_voc, cvat_coco, cvat_yolo, cvat_ultralytics]


@pytest.mark.parametrize(
    "write",
    [*CVAT, coco_itself, coco_in_one_folder, ultralytics, ultralytics_from_windows, darknet],
)
def test_layouts_with_splits(write):
    write("train", TRAIN)
    write("Validation", VAL)
    assert read() == CLEAN
    assert all(word not in said() for word in ("absent", "left out"))


@pytest.mark.parametrize("write", [*CVAT, studio_voc, studio_coco, studio_yolo])
def test_layouts_with_one_split(write):
    write("default", BOTH)
    assert read() == read(export("voc", "other", test=BOTH))
    assert "only split is divided by seed 0: 5 images to train on, and 1 held out" in said()


@FORMATS
def test_the_same_labels_in_any_format_and_place_have_one_fingerprint(kind):
    mine, other = load(export(kind, "d")), load(export("voc", "elsewhere/x"))
    assert mine.classes == ["cat", "dog"]
    assert mine.training_split.fingerprint() == other.training_split.fingerprint()


@FORMATS
def test_files_as_windows_and_macos_leave_them(kind):
    for path in list(Path(export(kind, "d")).rglob("*.*")):
        if path.suffix != ".jpg":
            text = path.read_text().replace("\n", " \n\n").replace("><", ">\n\t<")
            text = text.replace(" ", "\t ") if path.suffix == ".txt" else text
            path.write_bytes(f"\n{text}".replace("\n", "\r\n").encode("utf-8-sig"))
        for junk in (
            path.with_name(f"._{path.name}"),
            "d/__MACOSX" / path,
            path.with_name("Thumbs.db"),
        ):
            put(junk, b"\0\5\26\7")
        path.rename(path.with_suffix(path.suffix.upper()))
    Path("d/train/loop").symlink_to("..")
    assert read() == CLEAN


@FORMATS
def test_class_names_that_are_numbers_or_not_ascii(kind):
    names = ["10", "007", "no", "车", "Cafe\u0301"]
    labels = {f"é{n}": [(name, 1, 2, 30, 40)] for n, name in enumerate(names)}
    export(kind, "d", names, train=labels, valid={"x": labels["é0"]})
    assert load().classes == ["007", "10", "Cafe\u0301", "no", "车"]
    split = load(classes=["CAFÉ", 10]).training_split
    assert split.truth.labels.tolist() == [1, 0]
    assert split.other_classes == {"007": 1, "no": 1, "车": 1}


@FORMATS
def test_splits_may_have_different_images_of_one_name(kind):
    export(kind, "d", train=TRAIN, valid={"b": VAL["e"], "f": VAL["f"]})
    assert read()["val"]["b"] == VAL["e"]
    next(Path("d/valid").rglob("b.jpg")).unlink()
    if kind == "coco":
        with pytest.raises(UserError, match=r"coco\.json: there is no image 'b\.jpg'"):
            read()
        assert "errors, whose images are left out: 1" in said(skip_broken=True)
    else:
        assert "label files without an image, left out: 1" in said()
    assert list(read(skip_broken=True)["val"]) == ["f"]


@FORMATS
def test_boxes_are_cut_to_the_image_and_empty_ones_ignored(kind):
    boxes = [("cat", -4, 6, 70, 24), ("cat", 9, 9, 9, 20), ("dog", 66, 0, 70, 9)]
    truth = load(export(kind, "d", train=TRAIN, valid={"e": boxes})).domains["val"].truth
    assert truth.boxes[0].tolist() == [0, 6, 64, 24]
    assert truth.difficult.tolist() == [False, True, True]
    assert "edge, cut to it: 1" in said()
    assert "without area in the image, ignored: 2" in said()


@FORMATS
def test_boxes_refer_to_the_upright_image(kind):
    for path in Path(export(kind, "d")).rglob("*.jpg"):
        picture(path, (H, W), orientation=6)
    assert read() == CLEAN


@pytest.mark.parametrize("kind", ["voc", "coco"])
@pytest.mark.parametrize("size", [(0, 0), ("", None), (640, 480), (H, W), (10, 10)])
def test_wrong_or_missing_sizes_change_nothing(kind, size):
    assert read(export(kind, "d", size=size)) == CLEAN
    assert ("wrong stated sizes, ignored: 6" in said()) == bool(size[0])


@pytest.mark.parametrize("kind", ["voc", "coco"])
def test_an_image_that_was_resized_after_labelling_is_refused(kind):
    export(kind, "d")
    picture("d/valid/e.jpg", (32, 24))
    with pytest.raises(UserError, match=r"e\.jpg is 32×24, not the stated 64×48.*resized"):
        read()
    assert read(ignore_sizes=True)["val"]["e"] == [("dog", 10, 11, 32, 24)]


@pytest.mark.parametrize("kind", ["voc", "coco"])
@pytest.mark.parametrize(
    ("corner", "clear"), [((60, 40), True), ((40, 40), False), ((40, 60), False)]
)
def test_a_size_from_before_the_rotation_needs_boxes_that_settle_it(kind, corner, clear):
    labels = {"e": [("cat", 1, 1, *corner)], "f": [("cat", 1, 1, 9, 9)]}
    export(kind, "d", size=(H, W), train=TRAIN, valid=labels)
    for name in labels:
        picture(f"d/valid/{name}.jpg", (H, W), orientation=8)
    if clear:
        assert read()["val"] == labels
    else:
        with pytest.raises(UserError, match=r"e\.jpg is 64×48.*without its EXIF rotation"):
            read()


BOX = "<bndbox><xmin>10</xmin><ymin>11</ymin><xmax>40</xmax><ymax>42</ymax></bndbox>"
POINTS = [10, 20, 25, 11, 40, 42]
POLYGON = "".join(
    f"<{'xy'[n % 2]}{n // 2}>{v}</{'xy'[n % 2]}{n // 2}>" for n, v in enumerate(POINTS)
)
ROTATION = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
LINE = "0 0.390625 0.552083 0.468750 0.645833"


@pytest.mark.parametrize(
    ("kind", "file", "old", "new", "remark"),
    [
        ("voc", XML, BOX, f"<polygon>{POLYGON}</polygon>", "polygons"),
        (
            "voc",
            XML,
            BOX,
            "<bndbox><xmin>9.5</xmin><ymin>11.5</ymin><xmax>40.5</xmax><ymax>41.5</ymax></bndbox>"
            + ROTATION,
            "rotated",
        ),
        ("coco", JSON, '"bbox": [10, 11, 30, 31]', f'"segmentation": [{POINTS}]', "polygons"),
        (
            "coco",
            JSON,
            "[10, 11, 30, 31]",
            '[9.5, 11.5, 31, 30], "attributes": {"rotation": 90}',
            "rotated",
        ),
        ("coco", JSON, '"image_id": 0', '"image_id": "0"', ""),
        ("coco", JSON, '"e.jpg"', '"/data/local-files/?d=%65.jpg"', ""),
        (
            "yolo",
            TXT,
            LINE,
            "0.0 " + " ".join(str(v / (W, H)[n % 2]) for n, v in enumerate(POINTS)),
            "polygons",
        ),
        ("yolo", TXT, LINE, f"{LINE} 17", "score, track"),
        ("yolo", TXT, LINE, LINE.replace(".", ","), ""),
        ("yolo", TXT, LINE, LINE.replace(".", ",").replace(" ", ";"), ""),
        ("yolo", TXT, LINE, LINE.replace(" ", ","), ""),
        ("yolo", TXT, LINE, LINE.replace(" ", ", "), ""),
        ("voc", XML, ">40<", ">40,0<", ""),
        ("voc", XML, BOX, f"{BOX}<difficult>Unspecified</difficult>", "neither yes nor no"),
        ("coco", JSON, '"iscrowd": 0', '"iscrowd": "No"', ""),
    ],
    ids=range(15),
)
def test_other_ways_to_write_a_box(kind, file, old, new, remark):
    export(kind, "d")
    edit(file, old, new)
    assert read() == CLEAN
    assert remark in said()


@pytest.mark.parametrize(
    ("more", "ignored"),
    [
        ('"iscrowd": true', True),
        ('"iscrowd": "yes"', True),
        ('"iscrowd": 1, "segmentation": {}', True),
        ('"iscrowd": 1, "segmentation": {}, "attributes": {"occluded": false}', False),
    ],
)
def test_a_crowd_is_ignored_but_a_cvat_mask_is_not_a_crowd(more, ignored):
    export("coco", "d")
    edit(JSON, '31], "iscrowd": 0', f"31], {more}")
    assert load().domains["val"].truth.difficult.tolist() == [ignored, False, False]
    assert ("crowd boxes, ignored: 1" in said()) == ignored


def test_a_file_of_nothing_but_masks_has_no_crowds():
    export("coco", "d")
    edit(JSON, '"iscrowd": 0', '"iscrowd": 1, "segmentation": {"counts": "1"}')
    assert not load().domains["val"].truth.difficult.any()


def test_label_studios_keypoints_are_not_an_object():
    export("coco", "d", ["dog", "cat", "default"])
    points = '{"image_id": 0, "category_id": 14, "keypoints": [], "bbox": [1, 1, 9, 9]}, '
    edit(JSON, '"annotations": [', f'"annotations": [{points}')
    assert read() == CLEAN


@FORMATS
@pytest.mark.parametrize("names", [["P", "p"], ["Bb", "bB"]])
def test_classes_that_differ_only_in_case(kind, names):
    labels = {name: [(label, 1, 1, 9, 9)] for name, label in zip("ab", names, strict=True)}
    export(kind, "d", names, train=labels, valid={"c": labels["b"]})
    assert load(classes=names).training_split.truth.labels.tolist() == [0, 1]
    if kind == "voc" and names[0] == "Bb":  # Without ids, it is more likely a slip.
        assert load().classes == ["Bb"]
        assert "differ only in case are one class" in said()
    else:
        assert read()["train"] == labels
        assert load(classes=names[:1]).domains["val"].other_classes == {names[1]: 1}


def test_roboflows_top_category_does_not_make_case_matter():
    export("coco", "d", ["dog", "cat", "Cat"])
    for file in Path("d").rglob("*.json"):
        edit(file, '"name": "cat"', '"name": "cat", "supercategory": "Cat"')
    assert len(load(classes=["CAT"]).training_split.truth.labels) == 2


def test_yolo_without_names_or_a_label_file():
    export("yolo", "d")
    for file in ("d/data.yaml", "d/train/labels/c.txt"):
        Path(file).unlink()
    assert (load().classes, len(load().training_split)) == (["0", "1"], 4)
    assert "so classes are numbers" in said()
    assert "taken to have no objects: 1" in said()


def test_voc_finds_a_renamed_file_and_counts_what_it_leaves_out():
    for name, labels in {"train": TRAIN, "val": VAL, "x": {"g": []}}.items():
        cvat_voc(name, labels)
    for name in ("x", "cat_x"):
        Path(f"d/ImageSets/Main/{name}.txt").unlink()
    Path("d/Annotations/e.xml").rename("d/Annotations/7.xml")
    edit("d/Annotations/7.xml", "<size>", "<filename>C:\\x\\e.jpg</filename><size>")
    put("d/ImageSets/Main/val.txt", "7\nJPEGImages/f.jpg\nf")
    assert read() == CLEAN
    for kind in ("in no split, left out", "in no split's labels, left out", "again, read once"):
        assert f"{kind}: 1" in said()


@pytest.mark.parametrize(
    ("kind", "file", "old", "new", "cause"),
    [
        ("voc", XML, "</annotation>", "", "broken XML"),
        ("voc", XML, ">40<", ">4<", "object 1: xmax 4 is less than xmin 10"),
        ("coco", JSON, "}]}", "", "broken JSON"),
        ("coco", JSON, "[10, 11, 30, 31]", "[" * 10**5, "nested deeper than the limit"),
        (
            "coco",
            JSON,
            "30, 31]",
            "-3, 31]",
            "annotation 1 of e.jpg: its bbox [10, 11, -3, 31] has a neg",
        ),
        ("coco", JSON, "30, 31]", "NaN, 31]", "nan is not a coordinate"),
        ("coco", JSON, "30, 31]", "30]", "neither a bbox of four numbers nor a polygon"),
        ("coco", JSON, '"category_id": 0', '"category_id": 5', "no category has its category_id 5"),
        ("coco", JSON, '"image_id": 0', '"image_id": 5', "no image has its image_id 5"),
        ("coco", JSON, '"id": 3', '"id": 0', 'two "images" have the id 0'),
        ("coco", JSON, '"f.jpg"', '"e.jpg"', "labelled twice, and differently"),
        ("coco", JSON, '"file_name"', '"name"', 'entry 1 of "images" has no "file_name"'),
        ("yolo", TXT, "0 0.39", "3 0.39", "line 1: data.yaml has no class 3"),
        ("yolo", TXT, "0 0.39", "dog 0.39", "'dog' is not a class id"),
        ("voc", XML, ">40<", ">1,040<", "<xmax> is '1,040', not a number"),
        ("yolo", TXT, LINE, "0 25 26 30 31", "is it in pixels?"),
        ("yolo", TXT, " 0.645833", "", "4 numbers, where a box has 5"),
        ("yolo", TXT, LINE, " " * 2**24 + "0", "larger than the limit of 16 MiB"),
        ("yolo", "d/data.yaml", "nc: 3", "nc: 4", "nc is 4, but names has 3"),
        ("yolo", "d/data.yaml", "nc: 3", "a: &a [*a]", "over the limit"),
    ],
    ids=range(20),
)
def test_a_broken_file_is_named_with_its_cause(kind, file, old, new, cause):
    export(kind, "d")
    edit(file, old, new)
    with pytest.raises(UserError) as error:
        read()
    assert str(error.value).startswith(f"{file}: ")
    assert cause in str(error.value)


@pytest.mark.parametrize("kind", ["voc", "yolo"])
def test_two_images_for_one_label_are_refused(kind):
    picture(next(Path(export(kind, "d")).rglob("e.jpg")).with_suffix(".png"))
    with pytest.raises(UserError, match=r"could be .*e\.jpg or .*e\.png"):
        read()


def test_labels_in_two_formats_need_a_choice():
    export("coco", export("voc", "d"), train=VAL, valid=TRAIN)
    with pytest.raises(UserError, match=r"coco .* and voc .*--data\.reader\.format"):
        read()
    assert read(format="voc") == read(export("yolo", "other"), format="voc") == CLEAN


@FORMATS
def test_an_export_without_its_images(kind):
    for path in Path(export(kind, "d")).rglob("*.jpg"):
        path.unlink()
    with pytest.raises(UserError, match=r"no split has images|holds 0 images"):
        read()


def test_a_tree_that_is_too_deep_is_refused():
    export("voc", "d" + "/x" * 40)
    with pytest.raises(UserError, match="32 levels"):
        read()


@FORMATS
def test_labels_never_take_another_splits_images_for_their_absent_ones(kind):
    export(kind, "d", train={"e": TRAIN["b"], "f": TRAIN["d"]}, valid=VAL)
    for path in Path("d/train").rglob("*.jpg"):
        path.unlink()
    found = read()
    assert found["train"] | found["val"] == VAL


def test_one_split_of_a_yolo_export_has_the_exports_names():
    export("yolo", "d")
    assert load("d/valid").classes == ["cat", "dog"]
    put("d/data.yaml", "")
    with pytest.raises(UserError, match=r"data\.yaml: it should hold keys"):
        read()


def test_a_no_break_space_makes_no_new_class():
    export("voc", "d", train={"a": [("a b", 1, 1, 9, 9)]}, valid={"b": [("a\xa0b", 1, 1, 9, 9)]})
    assert load().classes == ["a b"]


@pytest.mark.parametrize(("kind", "skip_broken"), [("voc", False), ("coco", True)])
def test_fractions_in_place_of_pixels_are_refused(kind, skip_broken):
    export(kind, "d", train=TRAIN, valid={"e": [("cat", 0.1, 0.2, 0.5, 1)]})
    with pytest.raises(UserError, match="are they fractions"):
        read(skip_broken=skip_broken)


@pytest.mark.parametrize("run", ["runs/detect/predict", "yolov5/runs/val/exp2"])
def test_a_yolo_models_detections_are_not_labels(run):
    Path(export("yolo", "d"), "train/labels/c.txt").unlink()
    yolo("elsewhere", f"d/{run}/labels", {"c": VAL["e"], "e": VAL["f"]})
    assert read() == CLEAN
    assert "skipped, as it holds a YOLO model's runs" in said()


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cauvis_lits_outputs_are_not_read_as_data(suffix):
    studio_coco("", BOTH)
    Path("d/images").rename("d/photos")
    before = read()
    output = OutputFolder(Path("d"), "predict")
    for name in BOTH:
        output.save_picture(f"found/{name}.{suffix}", Image.new("RGB", (W, H)))
    output.write_json("inspect.json", {"images": ["e.jpg"]})
    put("d/run/.lock", "")
    put("d/run/compiled/x.json", '{"images": []}')
    assert read() == before
    assert "pictures that cauvis-lit wrote, left out: 6" in said()


def test_an_output_among_the_images_is_not_a_background():
    output = OutputFolder(Path(export("yolo", "d"), "valid/images"), "predict")
    output.save_picture("z.jpg", Image.new("RGB", (W, H)))
    put("d/valid/images/detections.json", "[]")
    assert read() == CLEAN


@pytest.mark.parametrize("start", ["", "/data/", "C:\\data\\"])
@pytest.mark.parametrize("folder", ["d", "d/day"])
def test_an_absent_path_is_not_taken_for_another_that_ends_alike(start, folder):
    export("yolo", folder, train=TRAIN, valid=VAL, test={"g": VAL["e"]})
    Path(folder, "data.yaml").unlink()
    places = "test: {0}night/test/images\ntrain: [{0}day/train, {0}day/more]\nval: {0}day/valid\n"
    put("d/data.yaml", places.format(start) + NUMBERED)
    assert read() == CLEAN
    assert all(f"{end}), which is absent" in said() for end in ("night/test/images", "day/more"))


@pytest.mark.parametrize("path", ["A", "./A/", "/home/me/A"])
def test_paths_start_from_the_yaml_files_path(path):
    for name, labels in CLEAN.items():
        yolo(f"d/A/images/{name}", f"d/A/labels/{name}", labels)
        yolo(f"d/B/images/{name}", f"d/B/labels/{name}", {f"other_{name}": VAL["e"]})
    put("d/data.yaml", f"path: {path}\ntrain: images/train\nval: images/val\n{NUMBERED}")
    assert read() == CLEAN


def test_labels_whose_folder_of_images_is_absent_are_counted():
    export("yolo", "d")
    for file in ("d/train/labels/camera/x.txt", "d/test/labels/y.txt"):
        put(file, LINE)
    assert "label files without an image, left out: 2" in said()


def test_a_named_split_is_a_domain():
    night = {"n": VAL["e"]}
    for name, labels in (CLEAN | {"night_val": night}).items():
        cvat_voc(name, labels)
    assert read() == CLEAN | {"night_val": night}
    export("yolo", "y", train=TRAIN, valid=VAL, dark=night)
    edit("y/data.yaml", "nc:", "night: ../dark/images\nurl: https://example.org/x\nnc:")
    assert read("y") == CLEAN | {"night": night}
    assert "absent" not in said(root="y")


def test_each_folder_may_have_its_own_class_names_at_no_cost_to_the_others(monkeypatch):
    for n in range(30):
        names = NAMES[n % 3 :] + NAMES[: n % 3]
        yolo(f"d/{n}", f"d/{n}", {f"a{n}": VAL["e"]}, names=names)
        put(f"d/{n}/classes.txt", "\n".join(names))
    monkeypatch.setattr(
        "cauvis_lit.data.formats.yolo_names._USUAL_YAML", looks := Mock(wraps=re.compile("x"))
    )
    assert load().classes == ["dog"]
    assert looks.fullmatch.call_count <= 60


def test_an_absent_split_whose_frames_have_the_names_of_others_is_skipped():
    cvat_coco("train", TRAIN)
    coco("elsewhere", "d/annotations/instances_val.json", {"b": VAL["e"], "c": [], "z": []})
    found = read()
    assert found["train"] | found["val"] == TRAIN
    assert "instances_val.json: its images are absent" in said()


def test_a_bare_folder_under_another_computers_path():
    yolo("d/images", "d/labels", TRAIN)
    yolo("d/held", "d/held", VAL)
    put("d/data.yaml", f"path: /home/me/pets\ntrain: images\nval: held\n{NUMBERED}")
    assert read() == CLEAN


def test_a_key_for_the_folder_of_all_splits_does_not_merge_them():
    Path(export("yolo", "d/pets"), "data.yaml").rename("d/data.yaml")
    edit("d/data.yaml", "train:", "home: /data/pets\ntrain:")
    assert read() == CLEAN
