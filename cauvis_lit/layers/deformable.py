"""Multi-scale deformable attention (Zhu et al., 2021)."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from cauvis_lit.layers.linear import Linear, autocast_once
from cauvis_lit.layers.sampling.fused import KERNELS, fused_sample
from cauvis_lit.layers.sampling.plain import Shapes, plain_sample

_LEAST_FOR_NUMBA = 2**13  # Fewer samples than this would never repay the time of compiling.

# Over a large memory, the values and positions take 120 MB a layer. A CPU computes them again in
# the backward pass in a small share of its step; a GPU would pay in memory traffic and launches.
_MOST_HELD = 2**22
_ALL_BUT_THE_SAMPLING: dict[str, Any] = {
    "use_reentrant": False,
    "preserve_rng_state": False,
    "context_fn": functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.cauvis_lit.sample.default]
    ),
}


class Levels(NamedTuple):
    """The shapes of the maps that are sampled."""

    shapes: Shapes
    sizes: Tensor  # [L, 2] int32, each level's width and height
    cells: Tensor  # [L × P × 2], how many cells one unit of each point's x and y spans

    @classmethod
    def of(cls, shapes: Shapes, points: int, device: torch.device) -> "Levels":
        sizes = torch.tensor([shape[::-1] for shape in shapes], dtype=torch.int32)
        return cls(shapes, sizes.to(device), (sizes / 2).repeat(1, points).flatten().to(device))


class DeformableAttention(nn.Module):
    """Each head samples a few points of every level, around its query's anchor."""

    fused = True
    """Whether to sample with the device's kernel, where there is one."""

    def __init__(self, dim: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.heads, self.points = heads, points
        self.sizes = heads, dim // heads, levels, points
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
        self, x: Tensor, position: Tensor, anchors: Tensor, memory: Tensor, levels: Levels
    ) -> Tensor:
        """Queries x [B, Q, C] and their positions attend to memory [B, N, C], giving [B, Q, C].

        Anchors are normalised points [B or 1, Q, 2], and offsets then count in cells. Or they are
        cxcywh boxes [B, Q, 4], and offsets are then relative to the box's size.
        """
        inputs = x, position, anchors, memory, levels
        if x.is_cpu and torch.is_grad_enabled() and memory.numel() > _MOST_HELD:
            return self.out(checkpoint(self._sample, *inputs, **_ALL_BUT_THE_SAMPLING))
        return self.out(self._sample(*inputs))

    def _sample(
        self, x: Tensor, position: Tensor, anchors: Tensor, memory: Tensor, levels: Levels
    ) -> Tensor:
        queries, shape = autocast_once(x + position), (self.heads, len(levels.shapes), self.points)
        offsets = self.offsets(queries).unflatten(-1, (self.heads, -1))
        # Samples start out on cell centres, where the gradient has two sides and rounding picks
        # one. So the grid is computed in the published order, apart from exact factors of 2.
        if anchors.shape[-1] == 4:
            anchors, sizes = anchors[:, :, None, None].split(2, -1)
            offsets = offsets.unflatten(-1, (-1, 2)) * (sizes / self.points)
        else:
            offsets = offsets / levels.cells
            anchors = anchors[:, :, None].repeat(1, 1, 1, len(levels.cells) // 2)  # To vectorise.
        grid = offsets.add_(anchors, alpha=2).sub_(1).view(*x.shape[:2], *shape, 2)
        weights = self.weights(queries).unflatten(-1, (self.heads, -1))
        weights = weights.softmax(-1, torch.float32).view(*x.shape[:2], *shape)
        values = self.value(memory).unflatten(-1, (self.heads, -1))
        if self._has_kernel(weights):
            return fused_sample(values, grid, weights, levels.sizes).flatten(2)
        return plain_sample(values, grid, weights, levels.shapes).flatten(2)

    def _has_kernel(self, weights: Tensor) -> bool:
        if not self.fused or torch.compiler.is_exporting() or weights.device.type not in KERNELS:
            return False
        return not weights.is_cpu or weights.numel() >= _LEAST_FOR_NUMBA
