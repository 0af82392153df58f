import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import cauvis_lit
from cauvis_lit.data.images import as_rgb
from cauvis_lit.data.pixel_range import SIXTEEN_BITS, find_range, to_uint8
from cauvis_lit.data.sampler import Share
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import settings_of
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, read_json, scenes, write_video

TWINS = [image[::2, ::2] for image in scenes(6)]


def spoiled(values, stuck, fill):
    """With a hot pixel, and a border of missing data."""
    values[50, 50], values[:3] = stuck, fill
    return values


SENSORS = {
    "counts": lambda twin, _: 7400 + np.uint16(twin),
    "12 bits": lambda twin, _: 16 * np.uint16(twin),
    "signed": lambda twin, _: 3 * np.int16(twin) - 400,
    "int32": lambda twin, _: 1000 * np.int32(twin),
    "kelvin": lambda twin, _: 280 + np.float32(twin) / 10,
    "int32 on a huge offset": lambda twin, _: spoiled(2 * 10**9 + np.int32(twin), 7, 0),
    "float64 on a huge offset": lambda twin, _: 1e12 + twin / 100,
    "float64 just under 1": lambda twin, _: 1 - 1e-9 + twin * 1e-12,
    "faint": lambda twin, _: twin * 1e-9,
    "drifting": lambda twin, number: 7400 + 3000 * number + np.uint16(twin),
    "stuck": lambda twin, number: spoiled(7400 + np.uint16(twin), 60_000 + number, 0),
    "not finite": lambda twin, _: spoiled(np.float32(twin) - 99, np.inf, np.nan),
    "no data": lambda twin, _: spoiled(np.float32(twin) / 9, 1e6, np.finfo("f4").min),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sensor", SENSORS)
def test_a_sensors_images_come_out_as_their_8_bit_twins(sensor):
    images = [SENSORS[sensor](twin, number) for number, twin in enumerate(TWINS)]
    pixel_range = find_range(images)
    assert (pixel_range is None) == (sensor == "drifting")
    for image, twin in zip(images, TWINS, strict=True):
        scaled = as_rgb(image, pixel_range)[3:]
        assert np.corrcoef(scaled.ravel(), twin[3:].ravel())[0, 1] > 0.99
        assert scaled.std() > 0.3 * twin.std()


@pytest.mark.parametrize("recorded", [None, SIXTEEN_BITS, (7400.0, 7700.0)])
@pytest.mark.parametrize(
    "twin", [TWINS[0], np.uint8(np.where(TWINS[0] > 150, 240, TWINS[0] // 16))]
)
def test_the_usual_ranges_give_the_same_bytes_whatever_the_checkpoint_saw(twin, recorded):
    for image in (twin / 255, np.float32(twin), np.int32(twin), 257 * np.uint16(twin)):
        assert np.array_equal(as_rgb(image, recorded), twin)
    for grey in (np.int32(twin[..., 0]), np.float32(twin[..., 0] / 255)):
        assert np.array_equal(as_rgb(Image.fromarray(grey), recorded)[..., 0], twin[..., 0])


@pytest.mark.parametrize("sign", [1, -1])
def test_flat_objects_on_quiet_backgrounds_keep_their_contrast(sign):
    random = np.random.default_rng(0)
    twins = random.integers(60, 120, (8, 1, 1, 1)) + random.integers(12, size=(8, 32, 32, 1))
    twins[:, 8:16, 8:16] = 240
    images = np.uint16(7400 + sign * twins)
    scaled = np.array([to_uint8(image, find_range(images)) for image in images])
    assert sign * np.corrcoef(scaled.ravel(), twins.ravel())[0, 1] > 0.999


def test_the_full_range_gives_the_high_byte():
    values = np.arange(2**16, dtype=np.uint16).reshape(256, 256, 1)
    assert np.array_equal(to_uint8(values, SIXTEEN_BITS), values >> 8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, -5, 1e9, np.nan])
def test_an_even_image_stays_even(value):
    assert np.ptp(as_rgb(np.full((1, 4), value))) == 0


@pytest.fixture
def thermal(data):
    """The shapes as 16-bit counts, with their 8-bit twins in `twins`."""
    shutil.copytree(data, "twins")
    for path in list(data.glob("*/JPEGImages/*")):
        cv2.imwrite(path.with_suffix(".png"), 7400 + np.uint16(cv2.imread(path)))
        path.unlink()


def test_a_run_records_its_range_and_every_command_uses_it(thermal, cli):
    fit, checkpoint = ("fit", "-c", TINY, "--trainer.max_steps=1"), "checkpoints/tiny/best.ckpt"
    cli(*fit)
    low, high = Checkpoint.read(Path(checkpoint)).settings["data"]["pixel_range"]
    assert 7400 <= low < high <= 7655
    assert "is finished" in cli("fit", "-c", "checkpoints/tiny/config.yaml").out
    cli(*fit, "--data.pixel_range=[0, 9000]", error="data.pixel_range was [74")

    path = next(Path("data/foggy/JPEGImages").iterdir())
    counts, detector = (
        cv2.imread(path, cv2.IMREAD_UNCHANGED)[..., ::-1],
        cauvis_lit.load(checkpoint),
    )
    expected = detector(to_uint8(counts, (low, high)), 0)
    assert detector(path, 0) == detector(np.float32(counts), 0) == expected
    assert expected != detector(to_uint8(counts, None), 0)
    write_video("clip.mkv", [counts[..., 0].copy()], pixels="gray16le")
    for source, image in {path: counts, "clip.mkv": counts[..., 0]}.items():
        cli("predict", "--ckpt_path", checkpoint, "--source", source, "--out=out", "--threshold=0")
        assert read_json(Path("out/detections.json"))[0]["box"] == detector(image, 0)[0]["box"]


@pytest.mark.parametrize("mosaic", [0, 1])
def test_training_gets_the_inputs_of_the_twins(mosaic, thermal):
    inputs = []
    for words in (["--data.root=twins"], ["--data.pixel_range=[7400, 7655]"]):
        data = Settings([str(TINY)], [*words, f"--data.mosaic={mosaic}"]).data()
        inputs.append(data.training_steps()[Share([[0, 1, 2]], 0, False)].batches[0].images)
    assert torch.equal(*inputs)


def test_a_run_from_before_the_setting_keeps_the_full_range(thermal, cli):
    cli("fit", "-c", TINY, "--trainer.max_time=00:00:00:00", status=124)
    content = torch.load(path := Path("checkpoints/tiny/last.ckpt"), weights_only=True)
    del content["settings"]["data"]["pixel_range"]
    torch.save(content, path)
    cli("fit", "-c", TINY, "--trainer.max_time=00:00:00:00", status=124)
    assert settings_of(Checkpoint.read(path)).data().pipeline.pixel_range == SIXTEEN_BITS


@pytest.mark.parametrize("darkest", [0, 120])
def test_a_dark_or_foggy_photograph_is_the_same_in_any_wide_type(darkest):
    photo = np.random.default_rng(0).integers(darkest, darkest + 20, (9, 9, 3), np.uint8)
    for wide in (photo / 255, photo.astype("f4") / 255, photo.astype("f4"), photo.astype("i4")):
        assert (as_rgb(wide) == photo).all()
