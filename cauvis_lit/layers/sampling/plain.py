"""The plain form, on `grid_sample`. Its samples take 557 MB in each encoder layer of `sdgod`."""

import torch
import torch.nn.functional as F
from torch import Tensor

Shapes = tuple[tuple[int, int], ...]
"""The height and width of each level."""


def plain_sample(values: Tensor, grid: Tensor, weights: Tensor, shapes: Shapes) -> Tensor:
    """The weighted sum of each query's bilinear samples, for each head.

    Args:
        values: [B, N, H, D], the cells of all levels, row by row.
        grid: [B, Q, H, L, P, 2] in float32, each point's x and y. A level spans -1 to 1, and is
            zero outside.
        weights: [B, Q, H, L, P] in float32.
        shapes: Of the L levels.

    Returns:
        [B, Q, H, D], summed in float32 and given in the type of the values.
    """
    levels = values.float().permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], 2)
    grids, level_weights = (t.transpose(1, 2).flatten(0, 1).unbind(2) for t in (grid, weights))
    sums = []
    with torch.autocast(values.device.type, enabled=False):
        for level, shape, points, weight in zip(levels, shapes, grids, level_weights, strict=True):
            samples = F.grid_sample(level.unflatten(2, shape), points, align_corners=False)
            sums.append((samples * weight[:, None]).sum(-1))
    total = sum(sums[1:], sums[0]).unflatten(0, (-1, values.shape[2]))
    return total.permute(0, 3, 1, 2).to(values.dtype)
