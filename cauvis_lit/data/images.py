"""Measures and decodes images."""

import io
import logging
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
import simplejpeg
import tifffile
from PIL import ExifTags, Image, ImageOps

from cauvis_lit.data.pixel_range import PixelRange, to_uint8
from cauvis_lit.errors import UserError
from cauvis_lit.utils.files import read_bytes

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm"}
    | {".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)
UNSUPPORTED_SUFFIXES = frozenset(  # These images are not read, and so must be reported.
    {".arw", ".cr2", ".cr3", ".dcm", ".dib", ".dng", ".exr", ".fits", ".hdr", ".heic", ".heif"}
    | {".hif", ".ico", ".j2k", ".jxl", ".nef", ".orf", ".pcx", ".pef", ".pfm", ".psd", ".qoi"}
    | {".raf", ".raw", ".rw2", ".svg"}
)

_FORMATS = "JPEG", "PNG", "BMP", "WEBP", "AVIF", "GIF", "JPEG2000", "PPM", "TGA"  # For Pillow.
_FILE_MIB, _MEGAPIXELS = 512, 150
_TOO_LARGE = f"larger than the limit of {_MEGAPIXELS} million pixels"
_END_MARKS = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}
# libjpeg's messages for lost pixels, which OpenCV would fill in silently.
_LOST_DATA = re.compile(
    "premature end|bad (Huffman|arithmetic) code|instead of RST"
    "|Unsupported (marker|JPEG process)|Invalid JPEG file structure|Bogus",
    re.I,
)
_SPARE_DATA = re.compile(r"\d\d extraneous bytes before marker 0xd\d")


def read_image(path: Path, pixel_range: PixelRange | None = None) -> np.ndarray:
    """The image as uint8 RGB [H, W, 3], rotated upright as its EXIF tag says."""
    return _rgb(read_pixels(path), pixel_range)


def read_pixels(path: Path, strict: bool = False) -> np.ndarray:
    """The upright image's values [H, W, C] in the file's own type, without alpha.

    With `strict`, a JPEG with data left over counts as damaged, though some cameras write those.
    """
    data = read_bytes(path, _FILE_MIB)
    kind, _, _, orientation = _read_header(io.BytesIO(data), path)
    with _explained(path, "a damaged or cut-off image"):
        pixels = None
        if kind == "JPEG":
            pixels = _decode_jpeg(data, strict)
        elif kind == "TIFF":
            pixels = _decode_tiff(data)
        elif kind in ("AVIF", "GIF", "TGA"):  # Not all builds of OpenCV read these.
            pixels = _values(Image.open(io.BytesIO(data), formats=[kind]))
        if pixels is not None:
            return _upright(_without_alpha(pixels), orientation)
        flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
        if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is None:
            raise ValueError("OpenCV cannot decode it")
        # OpenCV has applied the EXIF rotation itself.
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if pixels.ndim == 3 else pixels[..., None]


def as_rgb(
    image: str | os.PathLike[str] | Image.Image | np.ndarray, pixel_range: PixelRange | None = None
) -> np.ndarray:
    """Like `read_image`, for a file, a PIL image or an array of grey, RGB or RGBA values."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image).expanduser(), pixel_range)
    with _explained(getattr(image, "filename", "") or f"this {type(image).__name__}"):
        if isinstance(image, Image.Image):
            tags = getattr(image, "tag_v2", {})
            white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
            image = _values(ImageOps.exif_transpose(image))  # Pillow decodes only now.
            if white_is_zero and image.dtype != np.uint8:  # Pillow inverts only 8-bit TIFFs.
                image = _inverted(image, 8 * image.itemsize)
        pixels = np.asarray(image)
    shaped = pixels.ndim == 2 or pixels.shape[2:] in ((1,), (2,), (3,), (4,))
    if not (shaped and pixels.size and pixels.dtype.kind in "buif"):
        raise UserError(
            "an image is a path, a PIL image or an array [H, W, 3] of numbers; "
            f"this is {list(pixels.shape)} of {pixels.dtype}"
        )
    return _rgb(_without_alpha(pixels), pixel_range)


def measure_image(path: str, decode: bool = False) -> tuple[int, int, bool]:
    """The upright width and height, and whether EXIF swaps the two.

    Damage in the middle of the file is found only with `decode`.
    """
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > _FILE_MIB * 2**20:
                raise UserError(f"{path}: larger than the limit of {_FILE_MIB} MiB")
            kind, width, height, orientation = _read_header(file, path)
            # The end marker comes last, unless a phone has appended data to the file.
            start, end = file.tell(), _END_MARKS.get(kind, b"")
            whole = end in _read_at(file, max(0, size - 16)) or end in _read_at(file, start)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    if decode or not whole:
        read_pixels(Path(path), strict=decode)
    return (height, width, True) if orientation > 4 else (width, height, False)


def check_pixels(count: float, path: Path | str) -> None:
    if count > _MEGAPIXELS * 1e6:
        raise UserError(f"{path}: {_TOO_LARGE}")


def _read_header(file: BinaryIO, path: Path | str) -> tuple[str, int, int, int]:
    """The format, the stored width and height, and the EXIF orientation."""
    with _explained(path):
        if file.read(2) in (b"II", b"MM"):  # Pillow refuses many TIFFs of floats or signed values.
            page = tifffile.TiffFile(file, offset=0).pages.first
            check_pixels(page.size / 4, path)  # It may have hundreds of bands.
            kind, size = "TIFF", (page.imagewidth, page.imagelength)
            orientation = page.tags.valueof("Orientation")
        else:
            image, exif = Image.open(file, formats=_FORMATS), Image.Exif()
            kind, size = "JPEG" if image.format == "MPO" else str(image.format), image.size
            with suppress(SyntaxError, struct.error):  # OpenCV skips a broken tag too.
                exif.load(_exif_bytes(image, file))
            orientation = exif.get(ExifTags.Base.Orientation)
    check_pixels(size[0] * size[1], path)
    return kind, *size, int(orientation) if orientation in range(1, 9) else 1


def _exif_bytes(image: Image.Image, file: BinaryIO) -> bytes:
    """A PNG may store EXIF after its pixels, and Pillow would decode them all to get there."""
    if image.format != "PNG" or "exif" in image.info:
        return image.info.get("exif", b"")
    offset = 8
    while len(head := _read_at(file, offset, 8)) == 8 and head[4:].isalpha():
        length, kind = struct.unpack(">I4s", head)
        if kind == b"eXIf":
            return file.read(min(length, 2**24))
        if kind == b"IEND":
            break
        offset += length + 12
    file.seek(0)
    return b""


def _decode_jpeg(data: bytes, strict: bool) -> np.ndarray | None:
    """Gives OpenCV's pixels but raises on damage. None means that OpenCV should decode it."""
    try:
        return simplejpeg.decode_jpeg(data)
    except ValueError as error:
        padded = bytes(8) + _END_MARKS["JPEG"] in data
        has_spare_data = not padded and _SPARE_DATA.search(str(error))
        if _LOST_DATA.search(str(error)) or (strict and has_spare_data):
            raise
        return None


def _decode_tiff(data: bytes) -> np.ndarray | None:
    """Decodes grey and RGB TIFFs, some of which OpenCV misreads. Gives None for other kinds."""
    page = tifffile.TiffFile(io.BytesIO(data)).pages.first
    kind, bits = getattr(page.photometric, "name", ""), int(np.min(page.bitspersample))
    if kind not in ("MINISBLACK", "MINISWHITE", "RGB") or bits < 8:
        return None
    token = _DECODING_TIFF.set(True)
    try:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planar bands, H, W, bands]
    finally:
        _DECODING_TIFF.reset(token)
    pixels = np.concatenate(planes, axis=2)
    if tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples[-1:] and pixels.dtype.kind == "u":
        opaque = np.iinfo(pixels.dtype).max  # The colours are premultiplied by alpha.
        straight = pixels * (opaque / pixels[..., -1:].clip(min=1))
        pixels = straight.round().clip(0, opaque).astype(pixels.dtype)
    return _inverted(pixels, bits) if kind == "MINISWHITE" else pixels


def _refuse_padding(record: logging.LogRecord) -> bool:
    """tifffile fills in a damaged strip, and only logs that. Its other callers are not affected."""
    if _DECODING_TIFF.get() and record.levelno >= logging.ERROR:
        raise ValueError(record.getMessage())
    return True


_DECODING_TIFF = ContextVar("decoding_tiff", default=False)
logging.getLogger("tifffile").addFilter(_refuse_padding)


def _inverted(pixels: np.ndarray, bits: int) -> np.ndarray:
    if pixels.dtype.kind == "f":
        return 1 - pixels.astype(np.float64)
    return 2**bits - 1 - pixels if pixels.dtype.kind == "u" else ~pixels


def _values(image: Image.Image) -> np.ndarray:
    """Integer and float modes are kept, because Pillow would clip them to 8 bits."""
    return np.asarray(image if image.mode[0] in "IF" else image.convert("RGBA"))


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    pixels = np.atleast_3d(pixels)
    return pixels[..., : 1 if pixels.shape[2] < 3 else 3]


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return np.flip(pixels, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])


def _rgb(pixels: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    pixels = to_uint8(pixels, pixel_range)
    return np.ascontiguousarray(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels)


def _read_at(file: BinaryIO, offset: int, size: int = -1) -> bytes:
    file.seek(offset)
    return file.read(size)


@contextmanager
def _explained(name: Path | str, cause: str = "not an image, or a damaged one") -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UserError(f"{name}: {_TOO_LARGE}") from error
    except (MemoryError, UserError):
        raise
    except Exception as error:  # Each decoder raises its own types.
        raise UserError(f"{name}: {cause}") from error
