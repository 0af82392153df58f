"""The sizes of a split's images and objects, and how crowded the images are."""

import numpy as np

from cauvis_lit.data.images import measure_image
from cauvis_lit.data.split import Split
from cauvis_lit.sizes import Size, tile_windows, width_and_height

_SAMPLED_IMAGES = 500
_COMMON_CLASS = 0.02  # A class with a smaller share of the boxes does not decide the input's size.


class Statistics:
    """They are measured on a fixed sample of the images that have boxes.

    Attributes:
        pixels: The median image's area.
        aspect: The median image's width divided by its height.
        small: The lower quartile of the objects' sizes, in the class whose objects are smallest.
            A size is the square root of a box's area, as a fraction of that of its image.
        small_image: The square root of the area of the median image that holds such objects.
        large: The width and height that hold 99% of the boxes and half of each class's, as
            fractions of the image's.
    """

    def __init__(self, split: Split) -> None:
        truth = split.truth.take(~split.truth.difficult)
        images = np.random.default_rng(0).permutation(np.unique(truth.images))[:_SAMPLED_IMAGES]
        truth, images = truth.take(np.isin(truth.images, images)), np.sort(images)
        sizes = np.array([_size(split, index) for index in images], float)
        self._boxes, self._rows = truth.boxes, np.searchsorted(images, truth.images)
        self.pixels = float(np.median(sizes.prod(1)))
        self.aspect = float(np.exp(np.median(np.log(sizes[:, 0] / sizes[:, 1]))))
        relative = (truth.boxes[:, 2:] - truth.boxes[:, :2]) / sizes[self._rows]
        medians = (np.median(relative[truth.labels == n], 0) for n in np.unique(truth.labels))
        self.large = np.max([np.quantile(relative, 0.99, axis=0), *medians], 0)
        objects, counts = np.sqrt(relative.clip(1e-6).prod(1)), np.bincount(truth.labels)
        common = np.flatnonzero(counts >= min(_COMMON_CLASS * counts.sum(), counts.max()))
        self.small = min(float(np.quantile(objects[truth.labels == n], 0.25)) for n in common)
        self.small_image = float(np.median(sizes.prod(1)[self._rows[objects <= self.small]]) ** 0.5)

    def boxes(self, tile: Size | None = None) -> tuple[float, int]:
        """The mean number of boxes in an image or a tile, and the number in a crowded one."""
        places = self._rows[:, None]
        if tile:
            centres = (self._boxes[:, :2] + self._boxes[:, 2:]) / 2
            places = np.c_[places, centres // width_and_height(tile)]
        counts = np.unique(places, axis=0, return_counts=True)[1]
        return float(counts.mean()), int(np.quantile(counts, 0.99, method="higher"))

    def tiles(self, tile: Size | None) -> int:
        """How many forward passes the median image needs."""
        size = round((self.pixels * self.aspect) ** 0.5), round((self.pixels / self.aspect) ** 0.5)
        return len(tile_windows(size, width_and_height(tile))) if tile else 1


def _size(split: Split, index: int) -> tuple[int, ...]:
    if split.sizes is not None:
        return tuple(split.sizes[index])
    return measure_image(str(split.path(index)))[:2]
