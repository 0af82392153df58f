"""A data set's labelled boxes. Unlike those of `structures`, this type needs no PyTorch."""

from typing import NamedTuple

import numpy as np


class GroundTruth(NamedTuple):
    """The labelled boxes of a whole data set, a row each, in order of image."""

    images: np.ndarray  # [N] indices
    boxes: np.ndarray  # [N, 4] float32, xyxy in original pixels
    labels: np.ndarray  # [N]
    difficult: np.ndarray  # [N] booleans

    def take(self, rows: np.ndarray | slice) -> "GroundTruth":
        return GroundTruth(*(column[rows] for column in self))
