"""Finding and decoding images."""

import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cauvis_lit.errors import UserError
from cauvis_lit.files import read_bytes

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_FILE_MIB, _MEGAPIXELS = 512, 150


def read_image(path: Path) -> np.ndarray:
    """RGB bytes [H, W, 3], turned upright as the file's EXIF tag says."""
    data = read_bytes(path, _FILE_MIB)
    too_large = UserError(f"{path}: larger than the limit of {_MEGAPIXELS} million pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            width, height = Image.open(io.BytesIO(data)).size  # Reads the header alone.
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: not an image, or a damaged one") from error
    if width * height > _MEGAPIXELS * 1e6:
        raise too_large
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    if image is None:
        raise UserError(f"{path}: a damaged or cut-off image")
    return image


def walk_images(folder: Path, skipped: Path) -> Iterator[Path]:
    """The images at any depth, through links, but for hidden ones and a skipped subfolder's."""

    def fail(error: OSError) -> None:
        raise UserError(f"{error.filename}: {error.strerror}")

    seen = {skipped.resolve()} - {folder.resolve()}
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)
