import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cauvis_lit.data.checks.splits import SHARED, remarks
from cauvis_lit.data.formats.exports import FORMATS
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import as_yaml
from cauvis_lit.training.settings import Settings
from tests.data.exports import BOTH, TRAIN, VAL, export, load, picture, put, read, voc
from tests.helpers import TINY, read_json

NIGHT = {"n1": [("cat", 2, 2, 30, 30)], "n2": [("dog", 2, 2, 30, 30), ("cat", 9, 9, 40, 40)]}
MANY = {f"m{n}": [(["cat", "dog"][n % 2], n, 2, 40, 30)] for n in range(20)}
ANY = [
    "-c",
    TINY,
    "--data.reader",
    "AnyFormat",
    "--data.classes",
    "null",
    "--trainer.max_epochs",
    1,
]


def lists(**splits):
    for name, labels in splits.items():
        voc("d/JPEGImages", "d/Annotations", labels, f"d/ImageSets/Main/{name}.txt")


@pytest.mark.parametrize(
    "names", ["train val trainval", "trainval val", "train trainval", "train val all"]
)
def test_lists_that_hold_the_others(names):
    known = {"train": TRAIN, "val": VAL}
    lists(**{name: known.get(name, BOTH) for name in names.split()})
    assert read() == known


def test_a_test_split_is_scored_but_is_neither_the_source_nor_unseen():
    export("voc", "d", train=MANY, test=VAL, night=NIGHT)
    data, found = load(), read()
    assert (list(data.domains), data.unseen_names) == (["val", "night", "test"], ["night"])
    assert (found["train"] | found["val"], found["test"], len(found["val"])) == (MANY, VAL, 4)


def test_a_split_that_is_named_but_absent_is_reported_and_skipped():
    data = load(export("yolo", "d", valid=BOTH))
    assert "train (../train/images), which is absent" in remarks(data, training=True)[0]
    shutil.rmtree(export("coco", "e") + "/train")
    shutil.copy("e/valid/_annotations.coco.json", "e/valid.json")
    put("e/train.json", Path("e/valid.json").read_text().replace(".jpg", "x.jpg"))
    Path("e/valid.json").unlink()
    assert "e/train.json: its images are absent" in remarks(load("e"), training=True)[0]


def test_a_val_split_of_the_training_images_is_replaced():
    lists(train=MANY, val=MANY)
    found = read()
    assert (len(found["train"]), len(found["val"])) == (16, 4)


def test_splits_whose_names_say_nothing_are_chosen_by_the_user():
    lists(day=TRAIN, dusk=VAL, night=NIGHT)
    with pytest.raises(UserError, match=r"\(day, dusk, night\) is named train"):
        read()
    assert read(train_split="day", val_split="dusk") == {"train": TRAIN, "val": VAL, "night": NIGHT}


def test_the_new_format_of_the_docs(monkeypatch):
    page = (Path(__file__).parents[3] / "docs/data.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], example := {})
    monkeypatch.setitem(FORMATS, "boxes", example["read_splits"])
    for split, labels in {"train": TRAIN, "val": VAL}.items():
        for name, boxes in labels.items():
            picture(f"d/{split}/{name}.jpg")
            put(f"d/{split}/{name}.boxes", "\n".join(" ".join(map(str, box)) for box in boxes))
    assert read() == read(format="boxes") == {"train": TRAIN, "val": VAL}
    put("d/val/e.boxes", "cat 1 2 3 x")
    with pytest.raises(UserError, match=r"e\.boxes: line 1: 'x' is not a coordinate"):
        read()
    with pytest.raises(UserError, match="format: box is not one of coco, "):
        read(format="box")


def test_two_exports_in_one_folder_are_refused():
    export("voc", "d/day")
    export("voc", "d/night")
    with pytest.raises(UserError, match="could be day/train or night/train"):
        read()


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 99), share=st.floats(0.01, 0.99))
def test_a_split_keeps_each_image_once_and_copies_on_one_side(seed, share):
    if not Path("d").exists():
        export("voc", "d", all=MANY | {f"p_jpg.rf.{n}": [] for n in range(3)})
        shutil.copy("d/all/m0.jpg", "d/all/m1.jpg")
    train, val = read(seed=seed, val_share=share).values()
    assert (len(train) + len(val), len(train | val)) == (23, 23)
    assert min(len(train), len(val)) >= 1
    assert abs(len(val) - 23 * share) <= 3
    assert ("m0" in val) == ("m1" in val)
    assert len({f"p_jpg.rf.{n}" in val for n in range(3)}) == 1


def test_the_seed_decides_the_split():
    export("coco", "d", all=MANY)
    assert read()["val"] == read()["val"] != read(seed=1)["val"]


def test_domains_in_any_format_are_matched_by_name_and_may_lie_in_the_root():
    export("voc", "d")
    export(
        "yolo", "d/more", ["bird", "cat", "dog"], train=NIGHT, valid={"z": [("bird", 1, 1, 9, 9)]}
    )
    found = read(domains={"night": "d/more", "fog": export("coco", "fog", test=NIGHT)})
    assert found == {"train": TRAIN, "val": VAL, "night": NIGHT | {"z": []}, "fog": NIGHT}
    for domains, cause in (({"val": "fog"}, "a split has this name"), ({"x": "no"}, "no such")):
        with pytest.raises(UserError, match=cause):
            read(domains=domains | {"night": "d/more"})


@pytest.mark.parametrize(
    ("value", "classes"), [("dog", ["dog"]), ('[7, "no", Cat]', ["7", "no", "Cat"])]
)
def test_classes_of_the_users_choice(value, classes):
    export("coco", "d")
    values = Settings(["custom_small"], ["--data.root=d", f"--data.classes={value}"])
    assert values.as_dict()["data"]["classes"] == classes
    assert len(values.data().training_split.truth.labels) == 2
    with pytest.raises(UserError, match="the files name cat, dog"):
        read(classes=["bird"])


def test_the_default_config_needs_no_data_until_it_is_read():
    bare = Settings([name := "custom_small"])
    assert (bare.as_dict()["data"]["classes"], len(bare.data().classes)) == (None, 1)
    with pytest.raises(UserError, match=r"--data\.root DIR"):
        remarks(bare.data(), training=True)
    found = Settings([name], ["--data.root", export("yolo", "d", valid=BOTH)]).as_dict()
    assert found["data"]["classes"] == ["cat", "dog"]
    put("config.yaml", as_yaml(found))
    assert Settings(["config.yaml"]).as_dict() == found


def test_from_an_export_to_metrics_on_it_and_on_other_exports(cli):
    def validate(*argv):
        cli("validate", "--ckpt_path", "run/best.ckpt", "--out", "out", *argv)
        return read_json(Path("out/metrics.json"))["domains"]

    export("yolo", "d", valid=MANY)
    export("voc", "night", test=NIGHT)
    argv = ["fit", *ANY, "--trainer.default_root_dir=run", "--seed_everything=5"]
    cli(*argv, "--data.root=d", "--data.domains.night=night")
    first = read_json(Path("run/metrics.json"))["domains"]
    assert Checkpoint.read(Path("run/best.ckpt")).settings["data"]["classes"] == ["cat", "dog"]
    assert (first["val"]["images"], first["night"]["images"]) == (4, 2)
    assert validate() == first
    assert list(validate("--data.domains={}")) == ["val"]
    assert list(validate("--data.domains.fog=night")) == ["val", "night", "fog"]

    Path("d").rename("moved")
    assert "is finished" in cli(*argv, "--data.root=moved", "--data.domains.night=night").out
    cli("predict", "--ckpt_path", "run/best.ckpt", "--source", "night", "--out", "pictures")
    assert validate("--data.root", export("coco", "coco", all=MANY)) == {"val": first["val"]}
    assert validate("--data.root", "night") == {"val": first["night"]}
    put(export("coco", "broken", train=TRAIN, valid=NIGHT) + "/train/_annotations.coco.json", "{")
    assert validate("--data.root", "broken") == {"val": first["night"]}


def test_an_added_domain_leaves_out_its_unlabelled_split():
    domains = {"night": export("coco", "night", val=NIGHT, test={"x": []})}
    assert read(export("voc", "d"), domains=domains)["night"] == NIGHT
    assert "its split test has no boxes" in "".join(remarks(load(domains=domains), training=True))


@pytest.mark.parametrize(("more", "remark"), [({}, "test is not used"), (NIGHT, "2 images of")])
def test_a_test_split_that_repeats_val_is_reported(more, remark):
    lists(train=TRAIN, val=VAL, test=VAL | more)
    assert ("test" in read()) == bool(more)
    assert remark in remarks(load(), training=True)[0]


def test_validate_reports_training_images_also_with_the_run_inside_the_data(cli, monkeypatch):
    def validate(*argv, **expected):
        return cli("validate", "--ckpt_path=run/best.ckpt", *argv, **expected).err

    other = Path(export("voc", "other", all={"x": [("ant", 1, 1, 9, 9), ("bee", 1, 1, 9, 9)]}))
    other = other.absolute()
    monkeypatch.chdir(export("yolo", "d"))
    argv = "fit", *ANY, "--trainer.default_root_dir=run", "--data.root=."
    cli(*argv)
    assert "training images" not in validate()
    assert f"{SHARED}: 4 " in validate("--data.root=train")
    cli("predict", "--ckpt_path=run/best.ckpt", "--source=.", "--out=found", "--coco")
    assert "is finished" in cli(*argv).out
    validate("--data.root", other, "--data.classes=null", error="no box is of a class")
    shutil.copytree("train", "../train")
    shutil.copy("data.yaml", "..")
    assert f"{SHARED}: 4 " in validate("--data.domains.again=../train")
    shutil.rmtree("train")
    assert f"{SHARED}: 4 " in validate("--data.root=../train")
