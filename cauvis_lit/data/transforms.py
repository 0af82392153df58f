"""Resizing and augmentation. No other module knows of albumentations."""

import os
from collections.abc import Sequence
from random import Random
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert

from cauvis_lit.structures import Inputs

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise the import asks the network for updates.
import albumentations

_SHORTER_SIDES = range(480, 801, 32)  # DETR's, for an image size of 800.


class Pipeline:
    """Resizes and batches images; in training, also augments them with their boxes.

    See `DetectionData` for the arguments.
    """

    pixel_range: tuple[float, float] | None = None
    """What `read_image` is given for this pipeline's images."""

    def __init__(
        self,
        size: int,
        flip_probability: float = 0.0,
        longest_side: int | None = None,
        multi_scale: bool = False,
        photometric: float = 0.0,
    ) -> None:
        self.size, self.longest_side, self.multi_scale = size, longest_side, multi_scale
        self._resize = albumentations.Resize(size, size, interpolation=cv2.INTER_LINEAR)
        self.flip = albumentations.HorizontalFlip(p=flip_probability)
        steps = [self._resize, self.flip]
        self._augment = albumentations.Compose(
            [*steps, _photometric(photometric)] if photometric else steps,
            bbox_params=albumentations.BboxParams("albumentations", label_fields=["labels"]),
        )

    def batch(self, images: Sequence[np.ndarray]) -> Inputs:
        """RGB images [H, W, 3] of any sizes, as the arguments of `Detector.detect`."""
        pixels, extents = self.stack([self.resize(image) for image in images])
        return Inputs(pixels, torch.tensor([image.shape[1::-1] for image in images]), extents)

    def stack(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Resized images as one tensor, with their extents unless they are stretched."""
        if self.longest_side is None:
            return torch.stack(list(images)), None
        extents = torch.tensor([image.shape[:0:-1] for image in images])
        width, height = extents.amax(0).tolist()
        padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
        return torch.stack(padded), extents

    def resize(self, image: np.ndarray) -> Tensor:
        """An image [H, W, 3] as bytes [3, h, w]."""
        height, width = self.resized_shape(*image.shape[:2])
        return _channels_first(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR))

    def resized_shape(self, height: int, width: int, size: int | None = None) -> tuple[Any, ...]:
        """The height and width after resizing. They may be the symbolic sizes of a traced graph."""
        if self.longest_side is None:
            return self.size, self.size
        size, limit = size or self.size, self.longest_side
        short, long = torch.sym_min(height, width), torch.sym_max(height, width)
        return tuple(
            torch.sym_max(1, torch.sym_min(side * size // short, side * limit // long))
            for side in (height, width)
        )

    def augment(
        self, image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, seed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The image, its boxes (from xyxy pixels to normalised cxcywh) and their labels.

        Boxes are cut to the image, and dropped if that leaves nothing: albumentations would raise.
        """
        size = self.size
        if self.multi_scale:
            random = np.random.default_rng([seed, 1])  # Not the stream that albumentations gets.
            size = max(1, size * int(random.choice(_SHORTER_SIDES)) // _SHORTER_SIDES[-1])
            if random.random() < 0.5:
                image, boxes = _crop(image, boxes, random)
        height, width = image.shape[:2]
        self._resize.height, self._resize.width = self.resized_shape(height, width, size)
        boxes = (boxes / np.array([width, height, width, height], np.float32)).clip(0, 1)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        # `Compose.set_random_seed` would give every transform the same draws, so they share one
        # stream. The flip has its own, and so does not depend on which others there are.
        shared = np.random.default_rng([seed, 3])
        self._augment.set_random_state(shared, Random(shared.bytes(16)))
        self.flip.set_random_seed(seed)
        result = self._augment(image=image, bboxes=boxes[kept], labels=labels[kept])
        corners = torch.tensor(result["bboxes"], dtype=torch.float32).reshape(-1, 4)
        return (
            _channels_first(result["image"]),
            box_convert(corners, "xyxy", "cxcywh"),
            torch.tensor(result["labels"], dtype=torch.long),
        )


def _photometric(probability: float) -> Any:
    """Other light, haze, blur and noise. None of it is drawn from an image of another domain."""
    a = albumentations
    return a.Compose(
        [
            # Together these must not hide an object whose box stays.
            a.RandomGamma((60, 180), p=0.5),
            a.ColorJitter((0.5, 1.3), (0.4, 1.2), (0.2, 1.5), (-0.04, 0.04), p=1),
            a.PlasmaBrightnessContrast((-0.2, 0.3), (-0.4, 0.2), p=0.4),
            a.OneOf([a.GaussianBlur(sigma_limit=(0.3, 1.0)), a.MotionBlur((3, 5))], p=0.3),
            a.GaussNoise((0.005, 0.02), p=0.2),
        ],
        p=probability,
    )


def _crop(
    image: np.ndarray, boxes: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """DETR's crop: sides of 384 to 600 pixels, were the image's shorter one 400, 500 or 600."""
    whole = np.array(image.shape[1::-1])
    pixel = whole.min() / random.choice([400, 500, 600])
    sides = np.ceil(random.uniform(384 * pixel, np.minimum(600 * pixel, whole))).astype(int)
    left, top = corner = random.integers(whole - sides, endpoint=True)
    part = image[top : top + sides[1], left : left + sides[0]]
    return part, boxes - np.tile(corner, 2).astype(np.float32)


def _channels_first(image: np.ndarray) -> Tensor:
    return torch.from_numpy(image).permute(2, 0, 1)
