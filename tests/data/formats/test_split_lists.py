import json
from pathlib import Path

import pytest

from cauvis_lit.errors import UserError
from tests.data.exports import TRAIN, VAL, coco, export, put, read, said, voc, yolo

TEST = {"g h": VAL["e"], "p7": VAL["f"]}
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
ALL = TRAIN | VAL | TEST
WRITERS = {
    "voc": lambda: voc("d/JPEGImages", "d/Annotations", ALL),
    "coco": lambda: coco("d/JPEGImages", "d/result.json", ALL),
    "yolo": lambda: (yolo("d/JPEGImages", "d/labels", ALL), put("d/classes.txt", "dog\ncat")),
}


@pytest.mark.parametrize(
    ("kind", "file", "header", "line"),
    [
        ("voc", "{}.txt", "", "./JPEGImages/{0}.jpg ./Annotations/{0}.xml"),
        ("voc", "ImageSets/Main/{}.txt", "# made today\n", "{0}.jpg\t{0}.xml"),
        ("voc", "splits/{}_list.lst", "", "Annotations/{0}.xml"),
        ("voc", "splits/{}/ids.txt", "", "{0}"),
        ("voc", "{}Files.txt", "", "{0}"),
        ("coco", "{}", "", "{0}"),
        ("coco", "{}_labels.csv", "filename,x1,y1\n", '"{0}.jpg",3,4'),
        ("yolo", "ImageSets/Main/{}.txt", "", "{0}"),
        ("yolo", "lists/2007_{}.txt", "", "C:\\my data\\{0}.jpg 1,2,30,40,0"),
        ("voc", "{}.jsonl", "", '{{"image": "{0}.jpg"}}'),
        ("voc", "ImageSets/Segmentation/{}.txt", "", "{0}"),
        ("yolo", "{}.csv", ";id\n", "0;{0}"),
    ],
)
def test_lists_in_any_form_beside_any_format(kind, file, header, line):
    WRITERS[kind]()
    for name, labels in SPLITS.items():
        put(f"d/{file.format(name)}", header + "\n".join(map(line.format, labels)))
    assert read() == SPLITS


ROWS = [(f"{image}.jpg", split) for split, labels in SPLITS.items() for image in labels]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("metadata.csv", "image,split\n" + "\n".join(map(",".join, ROWS))),
        (
            "train_test_split.json",
            json.dumps({k: list(v) for k, v in SPLITS.items()} | {"seed": 1}),
        ),
        ("splits.json", json.dumps([{"file": image, "split": split} for image, split in ROWS])),
        ("split.yaml", "\n".join(map(": ".join, ROWS))),
        ("partition.txt", "\n".join(map("\t".join, ROWS))),
        ("dataset.json", json.dumps({k: {"files": list(v)} for k, v in SPLITS.items()})),
        ("index.json", json.dumps({image: {"split": split, "w": 64} for image, split in ROWS})),
    ],
    ids=range(7),
)
def test_one_file_for_all_splits(file, text):
    WRITERS["voc"]()
    put(f"d/{file}", text)
    assert read() == SPLITS


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("test.txt", "['p7.jpg', 'g h.jpg']"),
        ("test.json", json.dumps([{"image": f"{name}.jpg", "w": 64, "h": 48} for name in TEST])),
    ],
    ids=range(2),
)
def test_a_list_as_a_program_prints_it(file, text):
    WRITERS["voc"]()
    put(f"d/{file}", text)
    assert read()["test"] == TEST


@pytest.mark.parametrize(
    ("kind", "file"), [("voc", "ImageSets/Main/test"), ("yolo", "test"), ("coco", "holdout")]
)
def test_a_lone_test_list_leaves_the_rest_for_training(kind, file):
    WRITERS[kind]()
    put(f"d/{file}.txt", "g h.jpg\np7.jpg")
    train, val, test = read().values()
    assert (train | val, test) == (TRAIN | VAL, TEST)


def test_listed_test_images_leave_the_training_folder():
    export("yolo", "d", train=TRAIN | TEST, valid=VAL)
    put("d/test.txt", "g h.jpg,p7.jpg")
    put("d/train.txt", "b.jpg")
    assert read() == SPLITS
    assert "train.txt: not used, as the labels have their own splits" in said()


def test_listed_test_images_leave_a_val_that_repeats_train():
    WRITERS["yolo"]()
    put("d/data.yaml", "train: JPEGImages\nval: JPEGImages\nnames: [dog, cat]")
    put("d/autosplit_test.txt", "g h.jpg\np7.jpg")
    train, val, test = read().values()
    assert (len(train) + len(val), test) == (6, TEST)


def write_lists(folder, **lists):
    for file, labels in lists.items():
        put(f"{folder}/{file}", "".join(f"data/JPEGImages/{name}.jpg\n" for name in labels))


@pytest.mark.parametrize(("file", "start"), [("obj.data", "data/"), ("cfg/my.data", "C:\\x\\")])
def test_lists_that_only_darknets_data_file_names(file, start):
    WRITERS["yolo"]()
    write_lists("d", **{"a.txt": TRAIN, "b.list": VAL, "test.txt": TEST, "train.txt": ALL})
    text = f"\ufefftrain= {start}a.txt\r#valid = a.txt\rvalid  = {start}b.list\r\neval = coco"
    put(f"d/{file}", text)
    assert read() == SPLITS


def test_a_test_list_that_darknet_validates_on_is_still_the_test_split():
    WRITERS["yolo"]()
    write_lists("d", **{"train.txt": TRAIN | VAL, "test.txt": TEST})
    put("d/obj.data", "train = data/train.txt\nvalid = data/test.txt")
    train, val, test = read().values()
    assert (train | val, test) == (TRAIN | VAL, TEST)


def inline(labels, form="JPEGImages/{}.jpg"):
    return json.dumps(list(map(form.format, labels)))


@pytest.mark.parametrize(
    ("kind", "file", "text"),
    [
        ("yolo", "data", "\n".join(f"{name}: {inline(x)}" for name, x in SPLITS.items())),
        ("voc", "data", "\n".join(f"{name}: {inline(x)}" for name, x in SPLITS.items())),
        ("yolo", "data", f"train: JPEGImages\nval: {inline(VAL, '{}')}\ntest: {inline(TEST)}"),
        ("yolo", "data", f"train: [JPEGImages]\nval: [b.lst]\ntest: {inline(TEST, '/x/{}.jpg')}"),
        ("yolo", "cfg/pets", "path: ..\ntrain: a.txt\nval: b.lst\ntest: [c, JPEGImages/p7.jpg]"),
    ],
    ids=range(5),
)
def test_splits_that_are_listed_within_a_yaml_file(kind, file, text):
    WRITERS[kind]()
    Path("d/classes.txt").unlink(missing_ok=True)
    write_lists("d", **{"a.txt": TRAIN, "b.lst": VAL, "c": ["g h"]})
    put(f"d/{file}.yaml", f"{text}\nnames: [dog, cat, train]")
    assert read() == SPLITS


def test_an_absent_image_in_a_yaml_files_list_is_an_error():
    WRITERS["yolo"]()
    put("d/data.yaml", "train: JPEGImages\nval: [e.jpg, x.jpg]\nnames: [dog, cat]")
    with pytest.raises(UserError, match=r"data\.yaml: there is no image 'x\.jpg'"):
        read()


def test_a_test_folder_within_the_training_folder_is_not_trained_on():
    for folder, labels in {"": TRAIN, "/x": VAL, "/y": TEST}.items():
        yolo(f"d/images{folder}", f"d/labels{folder}", labels)
    put("d/data.yaml", "train: images\nval: images/x\ntest: [images/y]\nnames: [dog, cat]")
    assert read() == SPLITS


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("test.txt", "6\n7", "'7' is not understood"),
        ("split.txt", "[train]\nb\nc\nd\n[test]\ne\nf", "not understood"),
        ("splits.json", '{"train": [0, 1], "test": [2]}', "not understood"),
        ("test.txt", "# the rows\n6\n7", "not understood"),
        ("train_test_split.txt", "b 1\nc 1\nd 1\ne 0\nf 0", "not understood"),
        ("test.txt", "e.jpg\nx.jpg", "there is no image 'x.jpg'"),
        ("splits.csv", "b,train\nc,train\ne,test\nf,tset", "'f,tset' is not understood"),
        ("test.txt", "1,2,3,4,5", "not understood"),
        ("metadata.csv", "image,split\nb.jpg,0\nc.jpg,0\ne.jpg,1", "'e.jpg,1' is not understood"),
        ("splits.xlsx", "", "is no text"),
        ("test.txt", "e f", "could name"),
        ("test.txt", "e".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_list_that_is_not_understood_is_refused(file, text, cause):
    WRITERS["coco"]()
    put(f"d/{file}", text + "\np7" if cause == "could name" else text)
    with pytest.raises(UserError, match=f"{file}: .*{cause}"):
        read()


def test_a_list_that_is_not_understood_is_reported_beside_the_labels_own_splits():
    export("yolo", "d")
    put("d/test.csv", "id\n17\n18")
    assert read() == {"train": TRAIN, "val": VAL}
    assert "'18' is not understood" in said()


def test_other_files_with_such_names_are_not_lists():
    voc("d/JPEGImages", "d/Annotations", dict(enumerate(ALL.values())))  # Named 0.jpg and so on.
    before = read()
    put("d/history.csv", "epoch,phase,loss\n" + "1,train,0.5\n1,val,0.6\n" * 5)
    put("d/counts.csv", "split,images\ntrain,6,7\nval,2,3")
    put("d/split_counts.txt", "train 6\ntest 2")
    put("d/info.json", '{"train": 6, "test": 2}')
    put("d/train_loss.txt", "1 0.5\n2 0.4")
    put("d/test_predictions.csv", "image,score\n1.jpg,0.9")
    put("d/split_info.json", '{"train": 0.8, "val": 0.2}')
    put("d/split_notes.txt", "train is most\ntest is the rest")
    put("d/test.txt", "hello world")
    put("d/train.npy", "")
    put("d/train_log.txt", "epoch 1\ncaf\xe9".encode("latin-1"))
    put("d/val_scores.json", '{"map": 0.5}')
    put("d/train.yaml", "lr: 0.1\nepochs: 3")
    put("d/objects.csv", "image,class\nb.jpg,train")
    assert read() == before
