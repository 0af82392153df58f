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

# As many as a processor's cache holds. Over 34,000 tokens, the whole hidden layer takes 278 MB.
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
        """Tokens x [B, N, C] give [B, N, C]. The context is for the attention."""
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
    def __init__(
        self, among: nn.Module, attention: nn.Module, ffn: nn.Module, dim: int, dropout: float = 0
    ) -> None:
        super().__init__()
        self.among, self.attention, self.ffn, self.drop = among, attention, ffn, nn.Dropout(dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(3))

    def forward(self, x: Tensor, position: Tensor, visible: Tensor | None, *context: Any) -> Tensor:
        """Queries x [B, Q, C] read each other where visible [Q, Q], then the context's memory."""
        x = self.norms[0](x + self.drop(self.among(x, position, visible)))
        x = self.norms[1](x + self.drop(self.attention(x, position, *context)))
        return self.norms[2](x + self.drop(self.ffn(x)))


class DenseEncoder(nn.Module):
    """Every cell reads all others. With `scale`, a cell's content weights its position's code."""

    def __init__(
        self, layers: Iterable[EncoderLayer], temperature: float, scale: MLP | None = None
    ) -> None:
        super().__init__()
        self.layers, self.temperature, self.scale = nn.ModuleList(layers), temperature, scale

    def forward(self, level: Tensor, inside: Tensor | None) -> Memory:
        """A level [B, C, h, w], and in a padded batch which pixels [B, H, W] are image."""
        if inside is None:
            cells, visible = torch.ones_like(level[:1, 0]), None
        else:
            cells = F.interpolate(inside[:, None].float(), level.shape[2:])[:, 0]
            visible = cells.flatten(1)[:, None, None] > 0
        x, position = level.flatten(2).mT, map_encoding(cells, level.shape[1], self.temperature)
        for layer in self.layers:
            x = layer(x, position * self.scale(x) if self.scale else position, visible)
        return Memory(x, position, visible)


def init_xavier(*modules: nn.Module) -> None:
    for weight in nn.ModuleList(modules).parameters():
        if weight.dim() > 1:
            nn.init.xavier_uniform_(weight)
