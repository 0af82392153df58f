"""Image sizes, and the tiles that cover a large image."""

import math

import numpy as np

Size = int | tuple[int, int]
"""The side of a square, or a width and a height."""

OVERLAP = 0.2  # Neighbouring tiles share at least this much of a side.


def width_and_height(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def tile_windows(size: tuple[int, int], tile: tuple[int, int]) -> np.ndarray:
    """The places [T, 4] of evenly spaced tiles, as xyxy. Both arguments are a width and height."""
    sides = np.minimum(size, tile)
    starts = [
        np.linspace(0, whole - side, 1 + math.ceil((whole - side) / ((1 - OVERLAP) * side)))
        for whole, side in zip(size, sides, strict=True)
    ]
    corners = np.stack(np.meshgrid(*starts), -1).reshape(-1, 2).round().astype(int)
    return np.concatenate([corners, corners + sides], 1)
