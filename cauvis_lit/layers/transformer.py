"""Post-norm transformer layers, with their attention passed in."""

import torch.nn.functional as F
from torch import Tensor, nn

from cauvis_lit.layers.deformable import Atlas, DeformableAttention
from cauvis_lit.layers.linear import MLP, Linear, feed_forward, linear


class SelfAttention(nn.Module):
    """Multi-head attention whose queries and keys carry a position and whose values don't."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(dim, 3 * dim)
        self.out = Linear(dim, dim)
        for layer in (self.qkv, self.out):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, position: Tensor, visible: Tensor | None) -> Tensor:
        """x and position [B, Q, C] give [B, Q, C]; query i reads key j where `visible[i, j]`."""
        placed = x + position
        q, k, v = (
            linear(source, weight, bias).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for source, weight, bias in zip(
                (placed, placed, x), self.qkv.weight.chunk(3), self.qkv.bias.chunk(3), strict=True
            )
        )
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        return self.out(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self, attention: DeformableAttention, dim: int, hidden: int) -> None:
        super().__init__()
        self.attention = attention
        self.ffn = MLP(dim, hidden, dim).init_xavier()
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2))

    def forward(self, x: Tensor, position: Tensor, centres: Tensor, atlas: Atlas) -> Tensor:
        """Tokens x [B, N, C], with position [N, C] and centres [1, N, 2], give [B, N, C]."""
        x = self.norms[0](x + self.attention(x, position, centres, x, atlas))
        return self.norms[1](x + feed_forward(x, self.ffn))


class DecoderLayer(nn.Module):
    def __init__(
        self, among: SelfAttention, attention: DeformableAttention, dim: int, hidden: int
    ) -> None:
        super().__init__()
        self.among = among
        self.attention = attention
        self.ffn = MLP(dim, hidden, dim).init_xavier()
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(3))

    def forward(
        self,
        x: Tensor,
        position: Tensor,
        anchors: Tensor,
        visible: Tensor | None,
        memory: Tensor,
        atlas: Atlas,
    ) -> Tensor:
        """Queries x [B, Q, C] at anchors [B, Q, 4] read each other, then memory [B, N, C]."""
        x = self.norms[0](x + self.among(x, position, visible))
        x = self.norms[1](x + self.attention(x, position, anchors, memory, atlas))
        return self.norms[2](x + self.ffn(x))
