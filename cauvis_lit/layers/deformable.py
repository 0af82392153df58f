"""Multi-scale deformable attention (Zhu et al., 2021)."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from cauvis_lit.layers.gather import bilinear_gather
from cauvis_lit.layers.linear import Linear, linear

Shapes = tuple[tuple[int, int], ...]
"""The height and width of each level."""

_MARGIN = 2  # Cells of zeros around a level: room for all four neighbours of a point outside it.

# Over a large memory, the values and positions take 150 MB a layer and little time to compute, so
# the backward pass computes them again.
_MOST_HELD = 2**22
_ALL_BUT_THE_GATHER: dict[str, Any] = {
    "use_reentrant": False,
    "preserve_rng_state": False,
    "context_fn": functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.cauvis_lit.gather.default]
    ),
}


class Atlas:
    """The levels laid out under one another in one map, each inside a margin of zeros.

    A sample's neighbours are then the same distance apart in every level, and a sample outside
    its level needs no mask. The tensors hold one entry for each head, level and point.
    """

    def __init__(self, shapes: Shapes, heads: int, points: int, device: torch.device) -> None:
        self.shapes = shapes
        self.width = max(width for _, width in shapes) + 2 * _MARGIN
        self.height = _MARGIN
        self.tops = []
        for height, _ in shapes:
            self.tops.append(self.height)
            self.height += height + _MARGIN
        self.right, self.down = heads, heads * self.width
        entries = [
            (height, width, top * self.down + _MARGIN * self.right + head)
            for head in range(heads)
            for (height, width), top in zip(shapes, self.tops, strict=True)
            for _ in range(points)
        ]
        columns = torch.tensor(entries, dtype=torch.int32).T.contiguous().to(device)
        self.heights, self.widths, self.origins = columns.clone().unbind()

    def regions(self, canvas: Tensor) -> list[Tensor]:
        """Each level's view of a canvas [B, height, width, C]."""
        return [
            canvas[:, top : top + height, _MARGIN : _MARGIN + width]
            for (height, width), top in zip(self.shapes, self.tops, strict=True)
        ]

    def sample(self, values: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """Values [B, N, C], sampled at x, y [B, Q, heads × P] and summed by weights, as [B, Q, C].

        A position is in its level's cells, with the first cell's centre at 0.
        """
        batch, queries, _ = x.shape
        heads = self.right
        table = _Paint.apply(values, self).view(-1, values.shape[-1] // heads)
        left, top = x.detach().floor(), y.detach().floor()
        images = torch.arange(batch, dtype=torch.int32, device=x.device)[:, None, None]
        index = top.int().clamp_(min=-_MARGIN).clamp_(max=self.heights).mul_(self.down)
        index.add_(left.int().clamp_(min=-_MARGIN).clamp_(max=self.widths), alpha=self.right)
        index += self.origins + images * (self.height * self.down)
        index, x, y, weights = (
            t.reshape(batch * queries * heads, -1) for t in (index, x - left, y - top, weights)
        )
        sums = bilinear_gather(table, index, x, y, weights, self.right, self.down)
        return sums.view(batch, queries, -1)


class _Paint(torch.autograd.Function):
    """Tokens [B, N, C] onto a float32 canvas. Autograd would copy the canvas for each level."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, atlas: Atlas) -> Tensor:
        ctx.atlas = atlas
        batch, _, dim = tokens.shape
        canvas = tokens.new_zeros(batch, atlas.height, atlas.width, dim, dtype=torch.float32)
        levels = tokens.split([height * width for height, width in atlas.shapes], 1)
        for region, level in zip(atlas.regions(canvas), levels, strict=True):
            region.copy_(level.view_as(region))
        return canvas

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.cat([region.flatten(1, 2) for region in ctx.atlas.regions(grad)], 1), None


class DeformableAttention(nn.Module):
    """Each head of a query reads a few points of every level, around the query's anchor."""

    def __init__(self, dim: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.heads, self.points = heads, points
        self.offsets = Linear(dim, heads * levels * points * 2)
        self.weights = Linear(dim, heads * levels * points)
        self.value = Linear(dim, dim)
        self.out = Linear(dim, dim)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        nn.init.xavier_uniform_(self.value.weight)
        nn.init.xavier_uniform_(self.out.weight)
        # Each head starts out looking in a direction of its own, 1, 2, … cells away.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], -1)
        directions /= directions.abs().amax(-1, keepdim=True)
        rays = directions[:, None, None] * torch.arange(1, points + 1)[:, None]
        self.offsets.bias.data.copy_(rays.expand(-1, levels, -1, -1).flatten())

    def forward(
        self, x: Tensor, position: Tensor, anchors: Tensor, memory: Tensor, atlas: Atlas
    ) -> Tensor:
        """Queries x [B, Q, C], with their position added, read memory [B, N, C], giving [B, Q, C].

        Anchors [B or 1, Q, 2 or 4] are normalised points, from which offsets count in cells, or
        cxcywh boxes, to whose size the offsets scale.
        """
        inputs = x, position, anchors, memory, atlas
        if torch.is_grad_enabled() and memory.numel() > _MOST_HELD:
            return self.out(checkpoint(self._read, *inputs, **_ALL_BUT_THE_GATHER))
        return self.out(self._read(*inputs))

    def _read(
        self, x: Tensor, position: Tensor, anchors: Tensor, memory: Tensor, atlas: Atlas
    ) -> Tensor:
        queries, positions = x + position, []
        for axis, cells in enumerate((atlas.widths.float(), atlas.heights.float())):
            # A product for each axis keeps x and y apart in memory, where arithmetic vectorises.
            weight, bias = (p[axis::2].contiguous() for p in self.offsets.parameters())
            offsets = linear(queries, weight, bias).float()
            if anchors.shape[-1] == 4:
                offsets = offsets / (2 * self.points) * anchors[..., axis + 2, None]
            else:
                offsets = offsets / cells
            # Samples start out on cell centres, where the gradient has two sides and rounding
            # picks one. A centred coordinate rounds as the published `grid_sample` does.
            centred = offsets.add_(anchors[..., axis, None]).sub_(0.5)
            positions.append(torch.addcmul(cells.new_full((), -0.5), centred.add_(0.5), cells))
        weights = self.weights(queries).float().unflatten(-1, (self.heads, -1)).softmax(-1)
        return atlas.sample(self.value(memory), positions[0], positions[1], weights.flatten(-2))
