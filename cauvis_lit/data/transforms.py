"""Resizing and augmentation. Only this module imports albumentations."""

import os
import random
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert

from cauvis_lit.errors import UserError, full_message
from cauvis_lit.sizes import Size, tile_windows, width_and_height
from cauvis_lit.structures import Inputs

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise the import asks the network for updates.
import albumentations

TRANSFORM_TYPES = albumentations.BasicTransform, albumentations.BaseCompose

_FULL, _SCALES = 800, range(480, 801, 32)  # DETR's image size, and its shorter sides in training.


class Pipeline:
    """Resizes and batches images; in training, also augments them with their boxes.

    See `DetectionData` for the arguments.
    """

    def __init__(
        self,
        size: Size,
        flip_probability: float = 0.0,
        longest_side: int | None = None,
        multi_scale: bool = False,
        photometric: float = 0.0,
        transforms: Sequence[Any] = (),
        pixel_range: tuple[float, float] | None = None,
        tile_size: Size | None = None,
        crop_size: Size | None = None,
    ) -> None:
        self.crops = crop_size is not None
        if crop_size is not None:
            _check_crop(crop_size, size, longest_side)
        self._share = np.divide(width_and_height(crop_size or size), width_and_height(size))
        size = crop_size or size
        self.tile = None if tile_size is None else width_and_height(tile_size)
        self.pixel_range = pixel_range  # For `read_image`.
        self.size, self.longest_side, self.multi_scale = size, longest_side, multi_scale
        self._resize = albumentations.Resize(1, 1, interpolation=cv2.INTER_LINEAR)
        self._flip = albumentations.HorizontalFlip(p=flip_probability)
        lighting = [_photometric(photometric)] if photometric else []
        self._built_in = _with_boxes([self._resize, self._flip, *lighting])
        # Without `NoOp`, albumentations warns if none of the transforms is geometric.
        self._custom = _with_boxes([*transforms, albumentations.NoOp()]) if transforms else None

    def batch(self, images: Sequence[np.ndarray]) -> Inputs:
        """RGB images [H, W, 3] of any sizes, as the arguments of `Detector.detect`."""
        windows = None
        if self.tile:
            windows = [tile_windows(image.shape[1::-1], self.tile) for image in images]
            images = [
                image[top:bottom, left:right]
                for image, its_windows in zip(images, windows, strict=True)
                for left, top, right, bottom in its_windows
            ]
        pixels, extents = self.stack([self.resize(image) for image in images])
        sizes = torch.tensor([image.shape[1::-1] for image in images])
        return Inputs(pixels, sizes, extents, windows)

    def view_shape(self, image: np.ndarray) -> tuple[int, int]:
        """The height and width of what the detector sees at once: the image, a tile or a crop."""
        height, width = image.shape[:2]
        sides = np.minimum((width, height), self.tile or (width, height))
        width, height = np.ceil(sides * self._share).astype(int).tolist()
        return height, width

    def stack(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Resized images as one tensor, with their extents unless they are stretched."""
        if self.longest_side is None:
            return torch.stack(list(images)), None
        extents = torch.tensor([image.shape[:0:-1] for image in images])
        width, height = extents.amax(0).tolist()
        padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
        return torch.stack(padded), extents

    def resize(self, image: np.ndarray) -> Tensor:
        """An image [H, W, 3] as a uint8 tensor [3, h, w]."""
        height, width = self.resized_shape(*image.shape[:2])
        return _channels_first(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR))

    def resized_shape(self, height: int, width: int, scale: int = _FULL) -> tuple[Any, ...]:
        """The height and width after resizing. They may be the symbolic sizes of a traced graph."""
        if self.longest_side is None:
            return width_and_height(self.size)[::-1]
        assert isinstance(self.size, int)
        size, limit = max(1, self.size * scale // _FULL), self.longest_side
        short, long = torch.sym_min(height, width), torch.sym_max(height, width)
        return tuple(
            torch.sym_max(1, torch.sym_min(side * size // short, side * limit // long))
            for side in (height, width)
        )

    def augment(
        self, image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, seed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The image, its boxes (from xyxy pixels to normalised cxcywh) and their labels.

        Boxes are clipped to the image, and dropped if nothing is left: albumentations would raise.
        """
        scale = _FULL
        if self.multi_scale:
            generator = np.random.default_rng([seed, 1])  # albumentations gets other streams.
            scale = int(generator.choice(_SCALES))
            if generator.random() < 0.5:
                image, boxes = _crop(image, boxes, generator)
        height, width = image.shape[:2]
        boxes = (boxes / np.array([width, height, width, height], np.float32)).clip(0, 1)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        sample = {"image": image, "bboxes": boxes[kept], "labels": labels[kept]}
        if self._custom:
            sample = _apply_custom(self._custom, sample, seed)
        height, width = sample["image"].shape[:2]
        self._resize.height, self._resize.width = self.resized_shape(height, width, scale)
        _seed(self._built_in, [seed, 3])
        self._flip.set_random_seed(seed)  # So that flips do not depend on the other transforms.
        result = self._built_in(**sample)
        corners = torch.tensor(result["bboxes"], dtype=torch.float32).reshape(-1, 4)
        return (
            _channels_first(result["image"]),
            box_convert(corners, "xyxy", "cxcywh"),
            torch.tensor(result["labels"], dtype=torch.long),
        )


def _check_crop(crop_size: Size, image_size: Size, longest_side: int | None) -> None:
    if longest_side is not None:
        raise UserError("data.crop_size must be null with data.longest_side")
    for side, whole in zip(width_and_height(crop_size), width_and_height(image_size), strict=True):
        if side % 16 or not 0 < side <= whole:
            raise UserError(
                f"data.crop_size: {side} is not a multiple of 16 up to {whole}, which is that side "
                "of data.image_size"
            )


def _with_boxes(transforms: Sequence[Any]) -> Any:
    box_format = albumentations.BboxParams("albumentations", label_fields=["labels"])
    return albumentations.Compose(list(transforms), bbox_params=box_format)


def _seed(transforms: Any, seed: list[int]) -> None:
    """Give the transforms one shared stream. `set_random_seed` would give all the same draws."""
    generator = np.random.default_rng(seed)
    transforms.set_random_state(generator, random.Random(generator.bytes(16)))


def _apply_custom(transforms: Any, sample: dict[str, Any], seed: int) -> dict[str, Any]:
    _seed(transforms, [seed, 4])
    # A user's own transform may draw from the global generators.
    random.seed(seed + 1)
    np.random.seed(np.random.SeedSequence([seed, 5]).generate_state(1))
    torch.default_generator.manual_seed(seed)
    try:
        sample = transforms(**sample)
    except Exception as error:  # The user's transforms can raise anything.
        height, width = sample["image"].shape[:2]
        cause = f"{type(error).__name__} on a {width} × {height} image: {full_message(error)}"
        raise UserError(f"data.transforms: {cause}") from error
    image = sample["image"]
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)):
        raise UserError(
            "data.transforms must give uint8 RGB arrays. Leave out Normalize, ToFloat and "
            "ToTensorV2: the detector normalises its input itself."
        )
    return sample


def _photometric(probability: float) -> Any:
    """Changes of lighting, haze, blur and noise. None is taken from another domain's images."""
    a = albumentations
    return a.Compose(
        [
            # Even together, these must leave every labelled object visible.
            a.RandomGamma((60, 180), p=0.5),
            a.ColorJitter((0.5, 1.3), (0.4, 1.2), (0.2, 1.5), (-0.04, 0.04), p=1),
            a.PlasmaBrightnessContrast((-0.2, 0.3), (-0.4, 0.2), p=0.4),
            a.OneOf([a.GaussianBlur(sigma_limit=(0.3, 1.0)), a.MotionBlur((3, 5))], p=0.3),
            a.GaussNoise((0.005, 0.02), p=0.2),
        ],
        p=probability,
    )


def _crop(
    image: np.ndarray, boxes: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """DETR's crop: 384 to 600 pixels a side, from a shorter side scaled to 400, 500 or 600."""
    whole = np.array(image.shape[1::-1])
    pixel = whole.min() / generator.choice([400, 500, 600])
    sides = np.ceil(generator.uniform(384 * pixel, np.minimum(600 * pixel, whole))).astype(int)
    left, top = corner = generator.integers(whole - sides, endpoint=True)
    part = image[top : top + sides[1], left : left + sides[0]]
    return part, boxes - np.tile(corner, 2).astype(np.float32)


def _channels_first(image: np.ndarray) -> Tensor:
    return torch.from_numpy(image).permute(2, 0, 1)
