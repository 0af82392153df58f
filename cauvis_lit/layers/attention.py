"""Dense multi-head attention. Positions are added to queries and keys, but not to values."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cauvis_lit.layers.linear import Linear, autocast_once, linear

_MAX_HELD_WEIGHTS = 2**26


def dot_product_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, dropout: float = 0.0
) -> Tensor:
    """`F.scaled_dot_product_attention`. Training in bf16 on a CPU is twice as fast without it."""
    trains_on_cpu = q.is_cpu and q.requires_grad and q.dtype == torch.bfloat16
    if not trains_on_cpu or q.shape[:-1].numel() * k.shape[-2] > _MAX_HELD_WEIGHTS:
        return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores += (attn_mask.to(q.dtype).log() if is_bool else attn_mask).to(q.dtype)
    return F.dropout(scores.softmax(-1), dropout) @ v


class Memory(NamedTuple):
    """The encoder's output."""

    tokens: Tensor  # [B, N, C]
    position: Tensor  # [B or 1, N, C]
    attn_mask: Tensor | None  # [B, 1, 1, N], false on padding


class _MultiHead(nn.Module):
    out: Linear

    def __init__(self, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None) -> Tensor:
        """Query i attends to key j where `attn_mask[..., i, j]` is true or, as a float, 0."""
        mixed = dot_product_attention(q, k, v, attn_mask, self.dropout * self.training)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Attention(_MultiHead):
    """DETR's attention: positions are added to the content."""

    def __init__(self, dim: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__(heads, dropout)
        self.qkv, self.out = Linear(dim, 3 * dim), Linear(dim, dim)
        for layer in (self.qkv, self.out):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(
        self, x: Tensor, position: Tensor, attn_mask: Tensor | None, memory: Memory | None = None
    ) -> Tensor:
        """Cross-attention of x [B, Q, C] to the memory or, without one, self-attention."""
        dim, inputs = x.shape[-1], [x + position, x]
        widths = [2 * dim, dim]  # Queries and keys of the same tokens are one product.
        if memory:
            inputs[1:], widths = [memory.tokens + memory.position, memory.tokens], [dim] * 3
        weights, biases = (autocast_once(p).split(widths) for p in (self.qkv.weight, self.qkv.bias))
        *qk, v = map(linear, inputs, weights, biases)
        q, k = qk if memory else qk[0].chunk(2, -1)
        return self._attend(self._split(q), self._split(k), self._split(v), attn_mask)


class ConditionalAttention(_MultiHead):
    """Content and position have projections of their own (Meng et al., 2021)."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__(heads, dropout)
        self.q, self.k, self.v, self.q_position, self.k_position, self.out = _projections(dim)

    def forward(self, x: Tensor, position: Tensor, attn_mask: Tensor | None) -> Tensor:
        """Self-attention. x, position and the result are [B, Q, C]."""
        q, k = self.q(x) + self.q_position(position), self.k(x) + self.k_position(position)
        return self._attend(self._split(q), self._split(k), self._split(self.v(x)), attn_mask)


class AnchorAttention(_MultiHead):
    """DAB-DETR's cross-attention: a score is a content term plus a position term.

    In the `first` layer the queries have no content yet, so positions are also added to it.
    """

    def __init__(self, dim: int, heads: int, dropout: float, first: bool) -> None:
        super().__init__(heads, dropout)
        self.q, self.k, self.v, self.q_anchor, self.k_position, self.out = _projections(dim)
        self.q_position = Linear(dim, dim) if first else None

    def forward(self, x: Tensor, position: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        """Cross-attention. x, position, the encoded anchors and the result are [B, Q, C]."""
        q, k, k_position = self.q(x), self.k(memory.tokens), self.k_position(memory.position)
        if self.q_position:
            q, k = q + self.q_position(position), k + k_position
        q = torch.cat([self._split(q), self._split(self.q_anchor(anchors))], -1)
        k = torch.cat([self._split(k), self._split(k_position.expand_as(k))], -1)
        return self._attend(q, k, self._split(self.v(memory.tokens)), memory.attn_mask)


def _projections(dim: int) -> list[Linear]:
    layers = [Linear(dim, dim) for _ in range(6)]
    nn.init.zeros_(layers[-1].bias)
    return layers
