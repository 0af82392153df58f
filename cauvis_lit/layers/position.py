"""Sine encodings of positions in a map and of boxes."""

import math

import torch
from torch import Tensor


def sine_encoding(coordinates: Tensor, width: int, temperature: float) -> Tensor:
    """Coordinates [..., n] in [0, 1] as [..., n × width] interleaved sines and cosines."""
    exponents = torch.arange(0, width, 2, device=coordinates.device) / width
    angles = coordinates[..., None] * (2 * math.pi) / temperature**exponents
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def map_encoding(cells: Tensor, dim: int, temperature: float) -> Tensor:
    """Encode each cell's row and column, counted from 1 and divided by the image's size.

    Cells [..., h, w] are 1 in the image and 0 in its padding. The result is [..., h × w, dim].
    """
    rows, columns = cells.cumsum(-2), cells.cumsum(-1)
    coordinates = rows / (rows[..., -1:, :] + 1e-6), columns / (columns[..., -1:] + 1e-6)
    return sine_encoding(torch.stack(coordinates, -1).flatten(-3, -2), dim // 2, temperature)


def box_encoding(boxes: Tensor, dim: int) -> Tensor:
    """cxcywh boxes [..., 4] as [..., 2 × dim], in the order y, x, w, h."""
    x, y, w, h = boxes.unbind(-1)
    return sine_encoding(torch.stack([y, x, w, h], -1), dim // 2, 10_000)


def cell_centres(height: int, width: int) -> Tensor:
    """[height × width, 2]: each cell's centre as normalised x, y."""
    rows, columns = ((torch.arange(n) + 0.5) / n for n in (height, width))
    return torch.cartesian_prod(rows, columns).flip(-1)
