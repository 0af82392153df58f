import io
import os
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from cauvis_lit.data import AnyFormat, DetectionData
from cauvis_lit.data.checks.splits import remarks
from cauvis_lit.data.images import as_rgb, measure_image, read_image, read_pixels
from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.errors import UserError
from tests.helpers import scenes

PIXELS = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").shape == (60, 40, 3)


@pytest.mark.parametrize("suffix", ["avif", "jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_header_gives_the_size_that_decoding_gives(suffix, orientation, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(path, exif=exif)
    path.write_bytes(path.read_bytes() + bytes(99))  # As phones do.
    assert measure_image(str(path)) == (*read_image(path).shape[1::-1], orientation > 4)
    with path.open("rb") as file:
        assert np.array_equal(read_image(path), ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sixteen_bits_become_eight(suffix, channels, tmp_path):
    pixels = np.dstack([PIXELS, np.full((40, 60), 255, np.uint8)])[..., :channels]
    deep, plain = tmp_path / f"deep.{suffix}", tmp_path / f"plain.{suffix}"
    cv2.imwrite(deep, pixels.astype(np.uint16) * 257)
    cv2.imwrite(plain, pixels)
    assert np.array_equal(read_image(deep), read_image(plain))
    assert measure_image(str(deep)) == (60, 40, False)


@pytest.mark.parametrize("kind", ["u1", "i1", "u2", ">u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 5])
def test_a_tiff_gives_its_values_whatever_its_type_layout_and_alpha(kind, bands):
    values = np.dstack([PIXELS, PIXELS])[..., :bands] // 2
    values = (values - np.int16(60 * ("u" not in kind))).astype(kind)
    colours = 1 if bands < 3 else 3
    options = {"photometric": "rgb" if bands > 2 else "minisblack", "compression": "lzw"}
    options["extrasamples"] = ["unassalpha"] * (bands - colours)
    for layout, stored in {"contig": values, "separate": values.transpose(2, 0, 1)}.items():
        tifffile.imwrite(
            "a.tif", stored.squeeze(), planarconfig=layout if bands > 1 else None, **options
        )
        assert np.array_equal(read_pixels(Path("a.tif")), values[..., :colours])
        assert measure_image("a.tif") == (60, 40, False)


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [("u1", 255, 0), ("u2", 65535, 0), ("u2", 4080, 0), ("i2", 255, -255), ("f4", 1, 0)],
)
def test_a_white_is_zero_tiff_is_inverted(kind, black, white):
    grey = scenes(1)[0][..., 0]
    stored = (black + (white - black) / 255 * grey).round(6).astype(kind)
    tifffile.imwrite("a.tif", stored, photometric="miniswhite")
    assert np.corrcoef(read_image(Path("a.tif"))[..., 0].ravel(), grey.ravel())[0, 1] > 0.999


@pytest.mark.parametrize(("kind", "black"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_a_white_is_zero_tiff_is_the_same_from_pillow(kind, black):
    stored = (PIXELS[..., 0] / 255 * black).astype(kind)
    tifffile.imwrite("a.tif", stored, photometric="miniswhite")
    with Image.open("a.tif") as image:
        assert np.array_equal(as_rgb(image), read_image(Path("a.tif")))


def test_colours_that_are_premultiplied_by_alpha_are_not_darker():
    stored = np.dstack([PIXELS // 2, np.full((40, 60), 128, np.uint8)])
    tifffile.imwrite("a.tif", stored, extrasamples=["assocalpha"])
    assert np.abs(read_image(Path("a.tif")) - np.int16(PIXELS)).max() <= 2


@pytest.mark.parametrize(
    "name", ["P.tif", "1.tif", "CMYK.tif", "P.gif", "RGBA.tga", "L.pgm", "CMYK.jpg"]
)
def test_rarer_files_give_the_pixels_that_pillow_gives(name):
    Image.fromarray(PIXELS).convert(Path(name).stem).save(name)
    assert np.abs(read_image(Path(name)) - np.int16(Image.open(name).convert("RGB"))).max() <= 2


def test_a_jpeg_gives_opencvs_pixels_also_with_a_cameras_padding():
    data = cv2.imencode(".jpg", PIXELS)[1].tobytes()
    for content in (data, data[:-2] + bytes(500) + data[-2:]):
        Path("a.jpg").write_bytes(content)
        assert np.array_equal(
            read_pixels(Path("a.jpg"), strict=True), cv2.imread("a.jpg")[..., ::-1]
        )


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(
    "image", [scenes(1)[0], np.tile(PIXELS, (4, 4, 1))], ids=["drawn", "noise"]
)
def test_skip_broken_leaves_out_a_file_with_damage_in_its_middle(suffix, image):
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for number in range(6):
        data = bytearray(cv2.imencode(f".{suffix}", np.roll(image, 30 * number, 1))[1])
        if number == 3:
            data[len(data) // 2 : len(data) // 2 + 900] = bytes(900)
        Path(f"images/{number}.{suffix}").write_bytes(data)
        Path(f"labels/{number}.txt").write_text("0 0.5 0.5 0.2 0.2")
    Path("images/6.heic").touch()
    data = DetectionData(".", AnyFormat(skip_broken=True))
    assert len(data.training_split) + len(data.domains["val"]) == 5
    said = "\n".join(remarks(data, training=True))
    assert f"3.{suffix}: a damaged" in said
    assert "images of an unsupported format, left out: 1" in said


@pytest.mark.parametrize("marker", [0x7E, 0xC0, 0xC5, 0xC4, 0xD8])
def test_stray_bytes_within_a_jpeg_are_damage(marker):
    data = bytearray(cv2.imencode(".jpg", np.tile(PIXELS, (4, 4, 1)))[1])
    data[len(data) // 2 : len(data) // 2 + 2] = 0xFF, marker
    Path("a.jpg").write_bytes(data)
    with pytest.raises(UserError, match=r"a\.jpg: a damaged"):
        read_pixels(Path("a.jpg"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_every_mode_becomes_rgb(mode, tmp_path):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), image.convert("RGB"))


@pytest.mark.parametrize("kept", [0, 0.1, 0.7])
@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_a_cut_off_image_is_refused(kind, kept, tmp_path):
    whole = io.BytesIO()
    Image.fromarray(PIXELS).save(whole, kind)
    (tmp_path / "a").write_bytes(whole.getvalue()[: int(kept * whole.tell())])
    for read in (read_image, measure_image):
        with pytest.raises(UserError, match="damaged"):
            read(tmp_path / "a")


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side, tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    header = data[12:16] + struct.pack(">II", side, side) + data[24:29]
    header += struct.pack(">I", zlib.crc32(header))
    (tmp_path / "a.png").write_bytes(data[:12] + header + data[33:])
    with pytest.raises(UserError, match="150 million pixels"):
        read_image(tmp_path / "a.png")


def test_resizing_is_opencvs_bilinear():
    assert np.array_equal(
        Pipeline(32).resize(PIXELS).permute(1, 2, 0), cv2.resize(PIXELS, (32, 32))
    )


def test_a_flip_moves_the_boxes_and_boxes_are_cut_to_the_image():
    boxes = np.float32([[-5, 10, 30, 50], [70, 0, 80, 9], [7, 7, 7, 20]])
    image, boxes, labels = Pipeline(32, 1.0).augment(PIXELS, boxes, np.array([2, 1, 0]), seed=0)
    assert torch.equal(image, Pipeline(32).resize(PIXELS).flip(-1))
    torch.testing.assert_close(boxes, torch.tensor([[0.75, 0.625, 0.5, 0.75]]))
    assert labels.tolist() == [2]


def test_the_seed_alone_decides_the_flip_and_no_boxes_keep_their_types():
    def flips(pipeline, seeds):
        nothing = np.zeros((0, 4), np.float32), np.zeros(0, int)
        results = {seed: pipeline.augment(PIXELS, *nothing, seed) for seed in seeds}
        assert all(b.shape == (0, 4) and c.dtype == torch.long for _, b, c in results.values())
        return {seed: torch.equal(r[0], pipeline.resize(PIXELS)) for seed, r in results.items()}

    first = flips(Pipeline(32, 0.5), range(200))
    assert first == flips(Pipeline(32, 0.5), reversed(range(200)))
    assert 75 < sum(first.values()) < 125


def test_albumentations_does_not_ask_the_network():
    assert os.environ["NO_ALBUMENTATIONS_UPDATE"] == "1"


def test_a_png_may_have_its_exif_after_its_pixels(tmp_path):
    exif, path = Image.Exif(), tmp_path / "a.png"
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(path, exif=exif)
    data = path.read_bytes()
    start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    path.write_bytes(data[:start] + data[end:-12] + data[start:end] + data[-12:])
    assert measure_image(str(path))[:2] == read_image(path).shape[1::-1] == (40, 60)


def test_a_cut_off_pil_image_or_a_ragged_list_is_the_users_error(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:1200])
    with Image.open(path) as cut, pytest.raises(UserError, match=r"a\.jpg: .*damaged"):
        as_rgb(cut)
    with pytest.raises(UserError, match="this list: not an image"):
        as_rgb([PIXELS, PIXELS[1:]])


def test_photometric_changes_follow_the_seed_and_leave_the_boxes():
    image, boxes, labels = scenes(1)[0], np.float32([[10, 20, 90, 80]]), np.array([1])
    plain = Pipeline(64).augment(image, boxes, labels, 0)
    first, other, again = (
        Pipeline(64, photometric=1).augment(image, boxes, labels, seed) for seed in (1, 2, 1)
    )
    assert torch.equal(first[0], again[0])
    assert not torch.equal(first[0], other[0])
    assert not torch.equal(first[0], plain[0])
    assert torch.equal(first[1], plain[1])
