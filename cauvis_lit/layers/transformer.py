"""Post-norm transformer layers, with their sublayers passed in, and DETR's encoder."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cauvis_lit.layers.attention import Memory
from cauvis_lit.layers.chunks import in_chunks
from cauvis_lit.layers.linear import MLP, Linear
from cauvis_lit.layers.position import map_encoding

# This many values fit in a processor's cache. For 34,000 tokens, the hidden layer takes 278 MB.
_HIDDEN_VALUES = 2**21


class FeedForward(nn.Sequential):
    def __init__(self, dim: int, hidden: int, activation: nn.Module, dropout: float) -> None:
        super().__init__(Linear(dim, hidden), activation, nn.Dropout(dropout), Linear(hidden, dim))


class EncoderLayer(nn.Module):
    def __init__(self, attention: nn.Module, ffn: nn.Module, dim: int, dropout: float = 0) -> None:
        super().__init__()
        self.attention, self.ffn, self.drop = attention, ffn, nn.Dropout(dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2))

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        """Tokens x [B, N, C] give [B, N, C]. The context is passed to the attention."""
        x = x + self.drop(self.attention(x, *context))
        if x.is_cpu and isinstance(self.ffn, MLP) and not torch.compiler.is_compiling():
            rows = max(1, _HIDDEN_VALUES // len(next(self.ffn.parameters())))
            if x.shape[:-1].numel() > 2 * rows and not self.drop.p:
                weights = [*self.ffn.parameters(), *self.norms.parameters()]
                return in_chunks(self._feed_forward, x, rows, weights)
        return self._feed_forward(x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        x = self.norms[0](x)
        return self.norms[1](x + self.drop(self.ffn(x)))


class DecoderLayer(nn.Module):
    """`among` is the self-attention among the queries, and `attention` the cross-attention."""

    def __init__(
        self, among: nn.Module, attention: nn.Module, ffn: nn.Module, dim: int, dropout: float = 0
    ) -> None:
        super().__init__()
        self.among, self.attention, self.ffn, self.drop = among, attention, ffn, nn.Dropout(dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(3))

    def forward(
        self, x: Tensor, position: Tensor, attn_mask: Tensor | None, *context: Any
    ) -> Tensor:
        """Queries x [B, Q, C] give [B, Q, C]. The context is passed to the cross-attention."""
        x = self.norms[0](x + self.drop(self.among(x, position, attn_mask)))
        x = self.norms[1](x + self.drop(self.attention(x, position, *context)))
        return self.norms[2](x + self.drop(self.ffn(x)))


class DenseEncoder(nn.Module):
    """DETR's encoder. In DAB-DETR, `scale` multiplies each token's position encoding."""

    def __init__(
        self, layers: Iterable[EncoderLayer], temperature: float, scale: MLP | None = None
    ) -> None:
        super().__init__()
        self.layers, self.temperature, self.scale = nn.ModuleList(layers), temperature, scale

    def forward(self, level: Tensor, pixel_mask: Tensor | None) -> Memory:
        """Encode a level [B, C, h, w]. The pixel mask [B, H, W] is false on padding."""
        if pixel_mask is None:
            cells, attn_mask = torch.ones_like(level[:1, 0]), None
        else:
            cells = F.interpolate(pixel_mask[:, None].float(), level.shape[2:])[:, 0]
            attn_mask = cells.flatten(1)[:, None, None] > 0
        x, position = level.flatten(2).mT, map_encoding(cells, level.shape[1], self.temperature)
        for layer in self.layers:
            x = layer(x, position * self.scale(x) if self.scale else position, attn_mask)
        return Memory(x, position, attn_mask)


def init_xavier(*modules: nn.Module) -> None:
    for weight in nn.ModuleList(modules).parameters():
        if weight.dim() > 1:
            nn.init.xavier_uniform_(weight)
