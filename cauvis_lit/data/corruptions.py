"""The 15 common corruptions (Hendrycks and Dietterich, 2019; for detection, Michaelis et al.)."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from cauvis_lit.data.images import read_image
from cauvis_lit.data.pixel_range import PixelRange
from cauvis_lit.data.sampler import derive_seed
from cauvis_lit.data.split import Split
from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.errors import UserError
from cauvis_lit.structures import ImageBatch

GROUPS = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "weather": ("snow", "frost", "fog", "brightness"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
}
CORRUPTIONS = [name for names in GROUPS.values() for name in names]
SEVERITIES = [1, 2, 3, 4, 5]
_MIN_SIDE = 32  # The library's limit.


class Condition(NamedTuple):
    corruption: str
    severity: int


CLEAN = Condition("clean", 0)


class CorruptedBatches(Dataset[ImageBatch]):
    """Images are corrupted at their own size, each from a seed of its own."""

    def __init__(self, split: Split, pipeline: Pipeline, seed: int) -> None:
        self.split, self.pipeline, self.seed = split, pipeline, seed

    def __getitem__(self, item: tuple[Condition, list[int]]) -> ImageBatch:
        (condition, indices), images = item, []
        key, pixel_range = zlib.crc32(condition.corruption.encode()), self.pipeline.pixel_range
        for index in indices:
            seed = derive_seed(self.seed, key, condition.severity, index)
            images.append(corrupted(self.split.path(index), condition, seed, pixel_range))
        return ImageBatch(self.pipeline.batch(images), indices)


def corrupted(
    path: Path, condition: Condition, seed: int, pixel_range: PixelRange | None = None
) -> np.ndarray:
    import imagecorruptions

    image = read_image(path, pixel_range)
    if min(image.shape[:2]) < _MIN_SIDE:
        raise UserError(f"{path}: the corruptions need images of {_MIN_SIDE} pixels or more")
    if condition == CLEAN:
        return image
    np.random.seed(seed)  # Two corruptions ignore this, and take a seed as an argument.
    own = {"seed": seed} if condition.corruption in ("glass_blur", "impulse_noise") else {}
    return imagecorruptions.corrupt(image, condition.severity, condition.corruption, **own)
