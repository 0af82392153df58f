"""Dense multi-head attention. Queries and keys carry a position, and values don't."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cauvis_lit.layers.linear import Linear, autocast_once, linear


class Memory(NamedTuple):
    """An encoded map, as a decoder reads it."""

    tokens: Tensor  # [B, N, C]
    position: Tensor  # [B or 1, N, C]
    visible: Tensor | None  # [B, 1, 1, N]: the tokens that are not padding


class _MultiHead(nn.Module):
    out: Linear

    def __init__(self, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
        """Query i reads key j where `visible[..., i, j]` is true, or adds 0 to the score."""
        mixed = F.scaled_dot_product_attention(q, k, v, visible, self.dropout * self.training)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Attention(_MultiHead):
    """DETR's: positions are added to the content."""

    def __init__(self, dim: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__(heads, dropout)
        self.qkv, self.out = Linear(dim, 3 * dim), Linear(dim, dim)
        for layer in (self.qkv, self.out):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(
        self, x: Tensor, position: Tensor, visible: Tensor | None, memory: Memory | None = None
    ) -> Tensor:
        """x and position [B, Q, C] read the memory, or else each other, giving [B, Q, C]."""
        dim, inputs = x.shape[-1], [x + position, x]
        widths = [2 * dim, dim]  # Queries and keys of the same tokens are one product.
        if memory:
            inputs[1:], widths = [memory.tokens + memory.position, memory.tokens], [dim] * 3
        weights, biases = (autocast_once(p).split(widths) for p in (self.qkv.weight, self.qkv.bias))
        *qk, v = map(linear, inputs, weights, biases)
        q, k = qk if memory else qk[0].chunk(2, -1)
        return self._mix(self._split(q), self._split(k), self._split(v), visible)


class ConditionalAttention(_MultiHead):
    """Content and position have projections of their own (Meng et al., 2021)."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__(heads, dropout)
        self.q, self.k, self.v, self.q_position, self.k_position, self.out = _projections(dim)

    def forward(self, x: Tensor, position: Tensor, visible: Tensor | None) -> Tensor:
        """x and position [B, Q, C] read each other, giving [B, Q, C]."""
        q, k = self.q(x) + self.q_position(position), self.k(x) + self.k_position(position)
        return self._mix(self._split(q), self._split(k), self._split(self.v(x)), visible)


class AnchorAttention(_MultiHead):
    """A score is the sum of two: content with content, and an anchor with a token's position.

    In the `first` layer the queries have no content yet, so positions are also added to it.
    """

    def __init__(self, dim: int, heads: int, dropout: float, first: bool) -> None:
        super().__init__(heads, dropout)
        self.q, self.k, self.v, self.q_anchor, self.k_position, self.out = _projections(dim)
        self.q_position = Linear(dim, dim) if first else None

    def forward(self, x: Tensor, position: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        """x, position and encoded anchors [B, Q, C] read the memory, giving [B, Q, C]."""
        q, k, where = self.q(x), self.k(memory.tokens), self.k_position(memory.position)
        if self.q_position:
            q, k = q + self.q_position(position), k + where
        q = torch.cat([self._split(q), self._split(self.q_anchor(anchors))], -1)
        k = torch.cat([self._split(k), self._split(where.expand_as(k))], -1)
        return self._mix(q, k, self._split(self.v(memory.tokens)), memory.visible)


def _projections(dim: int) -> list[Linear]:
    layers = [Linear(dim, dim) for _ in range(6)]
    nn.init.zeros_(layers[-1].bias)
    return layers
