import shutil
from pathlib import Path

import pytest
from PIL import Image

from cauvis_lit.training.checkpoint import Checkpoint
from tests.helpers import read_json


@pytest.fixture
def predict(cli, trained, shapes):
    Path("photos/more").mkdir(parents=True)
    shutil.copy(shapes / "clear/JPEGImages/clear_test_000.jpg", "photos/a b.JPG")
    Image.open("photos/a b.JPG").resize((700, 100)).save("photos/more/wide.png")
    for name in ("notes.txt", "._a b.JPG"):
        Path("photos", name).write_text("not an image")
    words = "predict", "--ckpt_path", trained / "best.ckpt"
    return lambda *more, **options: cli(*words, *more, **options)


def test_a_folder_gives_pictures_and_boxes_in_original_pixels(predict):
    Path("photos/more/loop").symlink_to("..")
    predict("--source=photos", "--out=out", "--threshold=0")
    detections = read_json(Path("out/detections.json"))
    assert {tuple(item) for item in detections} == {("image", "label", "score", "box")}
    assert {item["label"] for item in detections} == {"disc", "square", "triangle"}
    assert len(detections) == 2 * 36
    for name, size in {"a b.JPG": (256, 192), "more/wide.png": (700, 100)}.items():
        assert Image.open(Path("out", name)).size == size
        for axis in (0, 1):
            reach = max(item["box"][axis + 2] for item in detections if item["image"] == name)
            assert size[axis] / 2 < reach <= size[axis]


def test_one_image_and_a_threshold(predict):
    predict("--source=photos/more/wide.png", "--out=all", "--threshold=0")
    every = read_json(Path("all/detections.json"))
    predict("--source=photos/more/wide.png", "--out=some", "--threshold", every[4]["score"])
    assert read_json(Path("some/detections.json")) == every[:5]
    assert every[0]["image"] == "wide.png"


def test_pictures_never_replace_the_images_or_become_input(predict):
    before = Path("photos/a b.JPG").read_bytes()
    predict("--source=photos", "--out=photos", error="would replace this image")
    predict("--source=photos/a b.JPG", "--out=photos", error="would replace this image")
    assert Path("photos/a b.JPG").read_bytes() == before
    shutil.copy("photos/more/wide.png", "photos/more/a b.JPG")
    predict("--source=photos", "--out=photos/more", error="would replace this image")
    Path("photos/more/a b.JPG").unlink()
    for _ in range(2):
        assert "in 2 image(s)" in predict("--source=photos", "--out=photos/out").out


@pytest.mark.parametrize("suffix", ["bmp", "jpeg", "tif", "webp"])
def test_an_earlier_picture_of_any_format_is_replaced(predict, suffix):
    Image.open("photos/a b.JPG").save(f"a.{suffix}")
    for _ in range(2):
        predict(f"--source=a.{suffix}", "--out=out")
    assert len(list(Path("out").glob("a.*"))) == 1


def test_weights_that_are_not_finite_are_an_error(predict, trained):
    checkpoint = Checkpoint.read(trained / "best.ckpt")
    checkpoint.path = Path("nan.ckpt")
    checkpoint.state_dict["head.content"].fill_(float("nan"))
    checkpoint.write()
    predict("--ckpt_path=nan.ckpt", "--source=photos", "--out=out", error="are not finite")


def test_a_bad_image_is_named_and_the_others_are_kept(predict):
    Path("photos/bad.jpg").write_text("<html>")
    predict("--source=photos", "--out=out", "--threshold=0", error="bad.jpg: not an image")
    assert len(read_json(Path("out/detections.json"))) == 2 * 36


def test_sources_without_images(predict):
    Path("empty").mkdir()
    predict("--source=empty", "--out=out", error="empty: holds no images")
    predict("--source=absent", "--out=out", error="absent: no such file or folder")
