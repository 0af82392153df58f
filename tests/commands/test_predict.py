import json
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from pycocotools.coco import COCO

import cauvis_lit
from cauvis_lit.data.video import Video
from cauvis_lit.distributed.signals import Watch
from cauvis_lit.errors import UserError
from cauvis_lit.inference.predictor import Predictor
from cauvis_lit.training.checkpoint import Checkpoint
from tests.helpers import TINY, label_own_detections, read_json, scenes, write_video


@pytest.fixture
def predict(cli, trained, shapes):
    Path("photos/more").mkdir(parents=True)
    shutil.copy(shapes / "clear/JPEGImages/clear_test_000.jpg", "photos/a b.JPG")
    Image.open("photos/a b.JPG").resize((700, 100)).save("photos/more/wide.png")
    for name in ("notes.txt", "._a b.JPG"):
        Path("photos", name).write_text("not an image")
    argv = "predict", "--ckpt_path", trained / "best.ckpt"
    return lambda *more, **options: cli(*argv, *more, **options)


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
    predict("--source=photos", "--out=photos/more", error="would replace this file")
    Path("photos/more/a b.JPG").unlink()
    for _ in range(2):
        assert "in 2 image(s)" in predict("--source=photos", "--out=photos/out").out


@pytest.mark.parametrize("suffix", ["avif", "bmp", "jpeg", "tif", "webp"])
def test_an_earlier_picture_of_any_format_is_replaced(predict, suffix):
    Image.open("photos/a b.JPG").save(f"a.{suffix}")
    for _ in range(2):
        predict(f"--source=a.{suffix}", "--out=out")
    names = [path.name for path in Path("out").glob("a.*")]
    assert names == ["a.avif.png" if suffix == "avif" else f"a.{suffix}"]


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


def assert_same_detections(found, expected):
    assert [item["label"] for item in found] == [item["label"] for item in expected]
    rows = ([[item["score"], *item["box"]] for item in some] for some in (found, expected))
    np.testing.assert_allclose(*rows, rtol=1e-4, atol=1e-3)


def test_a_videos_frames_give_what_the_same_images_give(predict, trained):
    write_video("photos/clip 1%d.avi", frames := scenes(5))
    for _ in range(2):
        predict("--source=photos", "--out=out", "--threshold=0", "--data.device_batch_size=2")
    found, predictor = (
        read_json(Path("out/detections.json")),
        cauvis_lit.load(trained / "best.ckpt"),
    )
    for number, frame in enumerate(frames):
        mine = [item for item in found if item.get("frame") == number]
        assert {item["image"] for item in mine} == {"clip 1%d.avi"}
        assert {item["time"] for item in mine} == {number / 10}
        assert_same_detections(mine, predictor(frame, 0))
    video = Video(Path("out/clip 1%d.avi.mp4"))
    assert (video.rate, [frame.image.shape for frame in video.frames()]) == (
        10,
        [(192, 256, 3)] * 5,
    )


def test_a_users_video_is_never_replaced(predict):
    write_video("clip.mp4", scenes(2))
    shutil.copy("clip.mp4", "photos")
    predict("--source=clip.mp4", "--out=.", error="would replace this video")
    predict("--source=clip.mp4", "--out=photos", error="would replace this file")
    predict("--source=clip.mp4", "--out=photos", "--no_pictures")
    assert Path("photos/clip.mp4").read_bytes() == Path("clip.mp4").read_bytes()


def test_a_cut_off_video_is_named_and_its_frames_are_kept(predict):
    write_video("clip.avi", scenes(8))
    os.truncate("clip.avi", Path("clip.avi").stat().st_size // 2)
    predict("--source=clip.avi", "--out=out", "--threshold=0", error="clip.avi: damaged or cut")
    assert read_json(Path("out/detections.json"))[0]["frame"] == 0


@pytest.mark.parametrize("source", ["photos", "clip.avi"])
def test_ctrl_c_keeps_the_results_so_far(source, predict, monkeypatch):
    write_video("clip.avi", scenes(4))
    monkeypatch.setattr(Watch, "signal", property(lambda watch: 2 * watch.unsaved))
    printed = predict("--source", source, "--out=out", "--threshold=0", status=130)
    assert "The results so far are kept" in printed.out
    assert len(read_json(Path("out/detections.json"))) == 36
    if source == "clip.avi":
        assert len(list(Video(Path("out/clip.avi.mp4")).frames())) == 1


def test_an_error_keeps_the_results_so_far(predict, monkeypatch):
    detect = Predictor.detect

    def failing(self, inputs):
        if inputs.sizes[0, 0] == 700:
            raise UserError("not finite")
        return detect(self, inputs)

    monkeypatch.setattr(Predictor, "detect", failing)
    predict("--source=photos", "--out=out", "--threshold=0", error="not finite")
    assert {item["image"] for item in read_json(Path("out/detections.json"))} == {"a b.JPG"}


def test_every_file_is_read_or_reported(predict):
    for name in ("b.avif", "c.jfif", "d.gif", "e.ppm"):
        Image.open("photos/a b.JPG").save(f"photos/{name}")
    Path("photos/phone.HEIC").touch()
    printed = predict("--source=photos", "--out=out")
    assert "in 6 image(s)" in printed.out
    assert "Skipped 1 file(s) of an unsupported type, such as photos/phone.HEIC" in printed.err


def test_threads_leave_the_hosts_warnings_and_generator_as_they_were(trained, monkeypatch):
    Image.fromarray(scenes(1)[0]).save("a.png")
    expected = cauvis_lit.load(trained / "best.ckpt")("a.png", 0)
    filters, state = list(warnings.filters), torch.get_rng_state()
    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as pool:
        patch.delattr(warnings, "catch_warnings")  # It is not safe in threads.
        predictors = list(pool.map(cauvis_lit.load, [trained / "best.ckpt"] * 3))
        found = list(pool.map(predictors[0], ["a.png"] * 6, [0] * 6))
    for detections in found:
        assert_same_detections(detections, expected)
    assert warnings.filters == filters
    assert torch.equal(torch.get_rng_state(), state)


def test_a_users_own_list_is_never_replaced(predict):
    Path("detections.json").write_text('[{"mine": 1}]')
    predict("--source=photos", "--out=.", error="detections.json: predict would replace")


def test_a_playlist_is_not_followed(predict):
    write_video("other.avi", scenes(1))
    Path("list.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    predict("--source=list.mp4", "--out=out", error="list.mp4: not a video")


def test_coco_results_have_the_label_files_ids_and_the_weak_detections(predict):
    images = [{"id": 70, "file_name": "D:\\set\\wide.png"}, {"id": 4, "file_name": "a b.JPG"}]
    kinds = [{"id": 9, "name": "Square"}, {"id": 0, "name": "disc"}]
    labels = {"images": images, "categories": kinds, "annotations": []}
    Path("labels.json").write_text(json.dumps(labels))
    predict("--source=photos", "--out=all", "--threshold=0")
    predict("--source=photos", "--out=out", "--threshold=1", "--coco=labels.json")
    assert read_json(Path("out/detections.json")) == []
    results = COCO("labels.json").loadRes("out/coco_results.json").dataset["annotations"]
    every = [d for d in read_json(Path("all/detections.json")) if d["label"] != "triangle"]
    for result, item in zip(results, every, strict=True):
        x, y, width, height = result["bbox"]
        assert [x, y, x + width, y + height] == pytest.approx(item["box"])
        assert result["image_id"] == {"a b.JPG": 4, "more/wide.png": 70}[item["image"]]
        assert result["category_id"] == {"disc": 0, "square": 9}[item["label"]]

    shutil.copy("photos/a b.JPG", "photos/more")
    predict("--source=photos", "--out=out", "--coco=labels.json", error="could be a b.JPG or more/")
    Path("photos/more/a b.JPG").rename("photos/new.jpg")
    predict("--source=photos", "--out=out", "--coco=labels.json", error="lists no image new.jpg")
    predict("--source=photos", "--out=out", "--coco")
    assert {row["image_id"] for row in read_json(Path("out/coco_results.json"))} == {1, 2, 3}


def test_python_gives_the_commands_detections_for_a_path_an_image_and_an_array(predict, trained):
    predict("--source=photos/more/wide.png", "--out=out", "--threshold=0")
    state, image = torch.get_rng_state(), Image.open("photos/more/wide.png")
    predictor = cauvis_lit.load(str(trained / "best.ckpt"))
    assert torch.equal(torch.get_rng_state(), state)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save("turned.png", exif=exif)
    pixels, turned = np.asarray(image), Image.open("turned.png")
    for given in (
        image.filename,
        image,
        image.convert("RGBA"),
        turned,
        pixels,
        257 * np.uint16(pixels),
        pixels / 255,
        np.int32(pixels),
    ):
        assert_same_detections(predictor(given, 0), read_json(Path("out/detections.json")))
    grey = np.asarray(image.convert("L"))
    assert predictor(Image.fromarray(257 * np.uint16(grey)), 0) == predictor(grey, 0)
    assert predictor.draw(image, predictor(image, 0)).size == image.size
    for wrong in (pixels * 1j, pixels.transpose(2, 0, 1), pixels[:0], None):
        with pytest.raises(UserError, match="an image is"):
            predictor(wrong)


def test_an_added_suffix_never_gives_two_pictures_one_name(predict):
    Image.new("RGB", (40, 30)).save("photos/more/wide.gif")
    Path("photos/more/wide.png").rename("photos/more/wide.gif.png")
    predict("--source=photos/more", "--out=out")
    sizes = {path.name: Image.open(path).size for path in Path("out").glob("*.png")}
    assert sizes == {"wide.gif.png": (700, 100), "wide.gif.png.png": (40, 30)}


def test_lists_and_batches_give_what_single_images_give(trained):
    predictor, frames = cauvis_lit.load(trained / "best.ckpt"), np.stack(scenes(5))
    expected, tensor = [predictor(frame, 0) for frame in frames], torch.tensor(frames)
    first = tensor.permute(0, 3, 1, 2)
    Image.fromarray(frames[0]).save("a.png")
    mixed = "a.png", Image.fromarray(frames[1]), frames[2], first[3], tensor[4]
    for images in (frames, tensor, first, (first / 255).requires_grad_(), mixed, iter(frames)):
        for found, single in zip(predictor(images, 0), expected, strict=True):
            assert_same_detections(found, single)
    assert predictor(first[0], 0) == expected[0]
    assert [len(found) for found in predictor([frames[0], frames[1, :50]], 0)] == [36, 36]
    assert predictor([]) == []
    for threshold in (30, "a.png"):
        with pytest.raises(UserError, match="threshold: a score from 0 to 1"):
            predictor("a.png", threshold)


def test_a_result_is_a_plain_list_and_has_arrays(trained):
    predictor = cauvis_lit.load(trained / "best.ckpt")
    found, nothing = (predictor(scenes(1)[0], threshold) for threshold in (0, 1))
    rows = zip(found.labels, found.scores.tolist(), found.boxes.tolist(), strict=True)
    plain = [{"label": predictor.classes[n], "score": score, "box": box} for n, score, box in rows]
    assert json.loads(json.dumps(found)) == plain
    assert (nothing, nothing.boxes.shape, nothing.labels.shape) == ([], (0, 4), (0,))


def test_the_default_threshold_is_the_best_of_the_source_domain(predict, trained, data, cli):
    label_own_detections(cli, trained / "best.ckpt", data)
    start = "--start_from", trained / "best.ckpt", "--model.lr=1e-9", "--trainer.max_steps=1"
    cli("fit", "-c", TINY, *start)
    best = Path("checkpoints/tiny/best.ckpt")
    predictor = cauvis_lit.load(best)
    assert predictor.threshold < 0.3
    assert f"--threshold {predictor.threshold:.3f}" in best.with_name("report.html").read_text()
    image = data / "clear/JPEGImages/clear_test_000.jpg"
    assert predictor(image) == predictor(image, predictor.threshold) != []
    predict("--ckpt_path", best, "--source", image, "--out=out")
    assert_same_detections(read_json(Path("out/detections.json")), predictor(image))
