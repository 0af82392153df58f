import re
from pathlib import Path

import pytest

from cauvis_lit.data import SingleDGOD
from cauvis_lit.data.formats.benchmarks import read_voc
from cauvis_lit.errors import UserError
from tests.helpers import annotation

CLASSES = ["bus", "car"]
CAR = annotation(("car", 10.7, 20, 30, 40.2))


def write(folder, lists, text=CAR):
    """A VOC folder; `lists` maps a list's name to its images."""
    folder = Path(folder)
    for part in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for listing, names in lists.items():
        (folder / f"ImageSets/Main/{listing}.txt").write_text("\n".join(names))
        for name in names:
            content = text if isinstance(text, bytes) else text.encode()
            (folder / f"Annotations/{name}.xml").write_bytes(content)
            (folder / f"JPEGImages/{name}.jpg").touch()
    return folder / "ImageSets/Main/train.txt"


SPELLINGS = [
    "Daytime_Sunny/daytime_clear/VOC2007 Daytime-Foggy/daytime_foggy/VOC2007 "
    "Dusk-rainy/dusk_rainy/VOC2007 Night_rainy/night_rainy/VOC2007 Night-Sunny/Night-Sunny",
    "Daytime_Sunny/daytime_clear DaytimeFoggy/daytime_foggy Dusk-rainy/dusk_rainy "
    "Night_rainy/night_rainy Night_Sunny/night_sunny/VOC2007",
    "daytime_clear daytime_foggy dusk_rainy night_rainy night_sunny",
    "daytime_clear/VOC2007 daytime_foggy/VOC2007 dusk_rainy/VOC2007 night_rainy/VOC2007 "
    "night_sunny/VOC2007",
]


@pytest.mark.parametrize("folders", SPELLINGS)
def test_each_spelling_of_the_benchmark(folders, tmp_path):
    for number, folder in enumerate(folders.split()):
        write(folder, {"train": [f"train{number}"], "test": [f"test{number}"]})
    reader = SingleDGOD()
    read = {name: reader.read_domain(tmp_path, CLASSES, name) for name in reader.domain_names()}
    assert {name: split.path(0).stem for name, split in read.items()} == {
        "day_clear": "test0",
        "day_foggy": "train1",
        "dusk_rainy": "train2",
        "night_rainy": "train3",
        "night_clear": "train4",
    }
    assert reader.read_training(tmp_path, CLASSES).path(0).stem == "train0"


def test_the_benchmark_truncates_and_subtracts_one_and_other_data_does_not(tmp_path):
    text = annotation(("car", 10.7, -1, 30, 40.2), ("bus", 5, 5, -1, -1))
    listing = write("daytime_clear", {"train": ["a"]}, text)
    boxes = SingleDGOD().read_training(tmp_path, CLASSES).truth.boxes
    assert boxes.tolist() == [[9, -2, 29, 39], [4, 4, 4, 4]]
    assert read_voc(listing, CLASSES).truth.boxes[0] == pytest.approx([10.7, -1, 30, 40.2])


def test_links_are_followed_and_two_copies_are_refused(tmp_path):
    write("elsewhere", {"train": ["a"]})
    for name in ("daytime_clear", "Daytime_Sunny"):
        Path(name).symlink_to("elsewhere")
    assert len(SingleDGOD().read_training(tmp_path, CLASSES)) == 1
    write("Daytime-Clear", {"train": ["a"]})
    with pytest.raises(UserError, match="day_clear could be"):
        SingleDGOD().read_training(tmp_path, CLASSES)
    with pytest.raises(UserError, match="day_foggy is missing"):
        SingleDGOD().read_domain(tmp_path, CLASSES, "day_foggy")


@pytest.mark.parametrize(
    "text",
    [
        CAR.encode("utf-8-sig"),
        CAR.encode("utf-16"),
        '\r\n<?xml version="1.0"?>\r\n' + CAR.replace("><", ">\r\n\t<"),
        CAR.replace(">car<", "> Car <").replace(">20<", "> 2e1\n<"),
        CAR.replace("<object>", "<size><width>0</width></size><object><difficult/>"),
        CAR.replace("<object>", "<object><part><name>bus</name><bndbox/></part>"),
    ],
)
def test_annotations_as_people_save_them(text):
    truth = read_voc(write("voc", {"train": ["a"]}, text), CLASSES).truth
    assert truth.boxes.tolist() == [pytest.approx([10.7, 20, 30, 40.2])]
    assert (truth.labels.tolist(), truth.difficult.tolist()) == ([1], [False])


def test_lists_and_names_as_people_save_them():
    listing = write("voc", {"train": ["a b.c", "d"]})
    listing.write_bytes("\r\na b.c \r\n\r\nd\r\n".encode("utf-8-sig"))
    Path("voc/JPEGImages/d.jpg").rename("voc/JPEGImages/d.PNG")
    assert read_voc(listing, CLASSES).files.tolist() == ["a b.c.jpg", "d.PNG"]


def test_other_classes_are_counted_and_difficult_boxes_marked():
    text = annotation(("train", 1, 1, 5, 5), ("bus", 1, 1, 5, 5, "<difficult>1</difficult>"))
    split = read_voc(write("voc", {"train": ["a", "b"]}, text), CLASSES)
    assert split.other_classes == {"train": 2}
    assert split.boxes_of(1).difficult.tolist() == [True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CAR[:-9], "broken XML"),
        ("", "broken XML"),
        ("<html/>", "not a VOC annotation"),
        (CAR.replace("20", "2 5"), "object 1: <ymin> is '2 5'"),
        (CAR.replace("20", "nan"), "object 1: <ymin> is 'nan'"),
        (CAR.replace("<xmax>30</xmax>", ""), "object 1: it has no <xmax>"),
        (CAR.replace("30", "3"), "object 1: xmax 3 is less than xmin 10.7"),
        (CAR.replace("<name>car</name>", ""), "object 1: it has no <name>"),
        (CAR + " " * 2**24, "larger than the limit of 16 MiB"),
    ],
    ids=range(9),
)
def test_a_broken_annotation_is_named_with_its_cause(text, cause):
    with pytest.raises(UserError, match=re.escape(f"a.xml: {cause}")):
        read_voc(write("voc", {"train": ["a"]}, text), CLASSES)


@pytest.mark.parametrize("file", ["Annotations/a.xml", "JPEGImages/a.jpg"])
def test_a_missing_file_is_named(file):
    listing = write("voc", {"train": ["a"]})
    Path("voc", file).unlink()
    with pytest.raises(UserError, match=f"{Path(file).parent}: has no file for 'a'"):
        read_voc(listing, CLASSES)


def test_data_of_other_classes_only_is_refused():
    with pytest.raises(UserError, match="the files name car"):
        read_voc(write("voc", {"train": ["a"]}), ["cat"])
