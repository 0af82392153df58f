"""What a detector returns for an image."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Detection = dict[str, Any]  # `label`, `score`, and `box` as xyxy in the image's pixels.


class Result(list[Detection]):
    """An image's detections by falling score. The properties give the same as arrays."""

    def __init__(self, detections: Iterable[Detection] = (), classes: Sequence[str] = ()) -> None:
        super().__init__(detections)
        self.classes = classes

    @property
    def boxes(self) -> np.ndarray:
        """[N, 4] float32, xyxy in the image's pixels."""
        return np.array([item["box"] for item in self], np.float32).reshape(-1, 4)

    @property
    def scores(self) -> np.ndarray:
        """[N] float32."""
        return np.array([item["score"] for item in self], np.float32)

    @property
    def labels(self) -> np.ndarray:
        """[N] int64, indices into `classes`."""
        return np.array([self.classes.index(item["label"]) for item in self], np.int64)
