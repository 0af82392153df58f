"""Resizing and augmentation. No other module knows of albumentations."""

import os

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise the import asks the network for updates.
import albumentations


class Pipeline:
    """Stretches an image to a square; in training, also flips it with its boxes."""

    def __init__(self, size: int, flip_probability: float = 0.0) -> None:
        self._resize = albumentations.Resize(size, size, interpolation=cv2.INTER_LINEAR)
        self._augment = albumentations.Compose(
            [self._resize, albumentations.HorizontalFlip(p=flip_probability)],
            bbox_params=albumentations.BboxParams("albumentations", label_fields=["labels"]),
        )

    def resize(self, image: np.ndarray) -> Tensor:
        """An image [H, W, 3] as bytes [3, size, size]."""
        return _channels_first(self._resize(image=image)["image"])

    def augment(
        self, image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, seed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The image, its boxes (from xyxy pixels to normalised cxcywh) and their labels.

        Boxes are cut to the image, and dropped if that leaves nothing: albumentations would raise.
        """
        height, width = image.shape[:2]
        boxes = (boxes / np.array([width, height, width, height], np.float32)).clip(0, 1)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        # It has generators of its own, which every worker would otherwise start in one state.
        self._augment.set_random_seed(seed)
        result = self._augment(image=image, bboxes=boxes[kept], labels=labels[kept])
        corners = torch.tensor(result["bboxes"], dtype=torch.float32).reshape(-1, 4)
        return (
            _channels_first(result["image"]),
            box_convert(corners, "xyxy", "cxcywh"),
            torch.tensor(result["labels"], dtype=torch.long),
        )


def _channels_first(image: np.ndarray) -> Tensor:
    return torch.from_numpy(image).permute(2, 0, 1)
