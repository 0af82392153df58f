"""Scales a sensor's values, such as 16-bit counts or temperatures, to 8 bits."""

from collections.abc import Iterable

import cv2
import numpy as np
import scipy

PixelRange = tuple[float, float]  # The values that become black and white.

SIXTEEN_BITS = 0.0, 65535.0
_MIN_SHARE = 1 / 8  # An image that spans less of a range gets under 32 grey levels.
_MARGIN = 4  # A range extends towards an outlier by at most this many times its spread.
_SAMPLES = 100_000  # The most values that are sampled from one image.


def to_uint8(pixels: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Scales [H, W, C] by the range, or by the image's own range if that one does not suit it."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixel_range is None or not _suits(pixels, pixel_range):
        pixel_range = _converted_range(pixels) or _range_of(_levels(pixels), _MIN_SHARE)
    low, high = pixel_range
    with np.errstate(over="ignore"):  # Missing data is often marked with the lowest float.
        scaled = (pixels.astype(np.result_type(pixels, np.float32)) - low) * (256 / (high - low))
    return np.nan_to_num(scaled, copy=False).clip(0, 255).astype(np.uint8)


def find_range(images: Iterable[np.ndarray]) -> PixelRange | None:
    """A common range for the images that are not 8-bit.

    It is None if their values lie so far apart that each image would lose its contrast.
    """
    levels = [_levels(pixels) for pixels in images if pixels.dtype != np.uint8]
    if not levels:
        return None
    low, high = _span(joined := np.unique(np.concatenate(levels)))
    inside = (some[(low <= some) & (some <= high)] for some in levels)
    if np.median([np.ptp(some) for some in inside if some.size]) < _MIN_SHARE * (high - low):
        return None
    return _range_of(joined, 1 / 2)


def _converted_range(pixels: np.ndarray) -> PixelRange | None:
    """Recognises 8-bit values in a wider type, so that a dark photograph is not stretched."""
    values = _sample(pixels).astype(np.float64)
    for white in (1.0, 255.0) if pixels.itemsize > 2 and _fits_float32(pixels) else ():
        if 0 <= pixels.min() <= pixels.max() <= white:
            levels = values * (255 / white)
            return (0.0, white) if np.allclose(levels, levels.round(), 1e-6, 0) else None
    return None


def _suits(pixels: np.ndarray, pixel_range: PixelRange) -> bool:
    """A range does not suit an image that it would mostly clip or turn all black."""
    if pixel_range == SIXTEEN_BITS:
        return pixels.dtype.type is np.uint16
    (low, high), values = pixel_range, _sample(pixels).astype(np.float64)
    inside = values[(low <= values) & (values <= high)]
    return bool(2 * len(inside) > len(values) and inside.max() > low + (high - low) / 255)


def _levels(pixels: np.ndarray) -> np.ndarray:
    """The image's distinct values, in order, without lone dead or hot pixels."""
    if _fits_float32(pixels):  # OpenCV's filter is much faster, but takes no wider type.
        with np.errstate(over="ignore"):
            smooth = cv2.medianBlur(np.ascontiguousarray(pixels, np.float32), 3)
    else:
        smooth = scipy.ndimage.median_filter(
            pixels.astype(np.float64), 3, mode="nearest", axes=(0, 1)
        )
    values = smooth[np.isfinite(smooth)]
    return np.union1d(_sample(values), [values.min(), values.max()]) if values.size else np.zeros(1)


def _fits_float32(pixels: np.ndarray) -> bool:
    """Whether float32 keeps the values apart. It merges a tiny spread on a huge offset."""
    if np.can_cast(pixels.dtype, np.float32):
        return True
    values = np.unique(_sample(pixels))
    with np.errstate(over="ignore"):
        return len(np.unique(values.astype(np.float32))) > 0.8 * len(values)


def _span(levels: np.ndarray) -> PixelRange:
    """The lowest and highest level, limited so that an outlier such as -9999 costs little."""
    trimmed = 1 + len(levels) // 1000 if len(levels) > 3 else 0
    low, high = levels[[trimmed, -1 - trimmed]].tolist()
    margin, (lowest, highest) = _MARGIN * (high - low), levels[[0, -1]].tolist()
    if lowest <= 0 and lowest < low - margin:  # It marks missing data, and needs little room.
        lowest = low - (high - low)
    return max(lowest, low - margin), min(highest, high + margin)


def _range_of(levels: np.ndarray, min_share: float) -> PixelRange:
    """A standard range if the levels fill enough of it, or else their span."""
    (low, high), (lowest, highest) = _span(levels), levels[[0, -1]].tolist()
    for white in (1.0, 255.0) if lowest >= 0 else ():
        if highest <= white and not 0 < highest - lowest < min_share * white:
            return 0.0, white
    widened = not (levels % 257).any()  # 8-bit values were multiplied up to 16 bits.
    if lowest >= 0 and highest < 2**16 and (widened or not 0 < high - low < min_share * 2**16):
        return SIXTEEN_BITS
    return low, high if low < high else low + abs(low)


def _sample(values: np.ndarray) -> np.ndarray:
    if values.size <= _SAMPLES:
        return values.ravel()
    return values.flat[np.random.default_rng(0).integers(values.size, size=_SAMPLES)]
