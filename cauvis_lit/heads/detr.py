"""DETR (Carion et al., 2020): a transformer encoder and decoder, with learned queries."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from cauvis_lit.heads.class_box_head import ClassBoxHead
from cauvis_lit.heads.interface import Head, check_sizes, only_width
from cauvis_lit.layers.attention import Attention
from cauvis_lit.layers.transformer import (
    DecoderLayer,
    DenseEncoder,
    EncoderLayer,
    FeedForward,
    init_xavier,
)
from cauvis_lit.structures import Predictions, PredictionSet, Targets


class DETR(Head):
    """Each query gives one box, and a softmax over the classes and "no object".

    Args:
        channels: The width of its one level.
        classes: The number of classes.
        queries: The most objects that it can find in an image.
        encoder_layers: The encoder's depth.
        decoder_layers: The decoder's depth.
        hidden: The width inside the feed-forward networks.
        heads: Attention heads.
        dropout: In the attention, the feed-forward networks and their outputs.
    """

    takes_padding = True

    def __init__(
        self,
        channels: Sequence[int],
        classes: int,
        queries: int = 100,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        hidden: int = 2048,
        heads: int = 8,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        dim = only_width(channels)
        check_sizes(dim, queries, encoder_layers, decoder_layers, hidden, heads, dropout)
        attention = partial(Attention, dim, heads, dropout)
        ffn = partial(FeedForward, dim, hidden, nn.ReLU(), dropout)
        layers = (EncoderLayer(attention(), ffn(), dim, dropout) for _ in range(encoder_layers))
        self.encoder = DenseEncoder(layers, temperature=10_000)
        self.positions = nn.Parameter(torch.randn(queries, dim))
        self.decoder = nn.ModuleList(
            DecoderLayer(attention(), attention(), ffn(), dim, dropout)
            for _ in range(decoder_layers)
        )
        self.decoder_norm, self.predictor = nn.LayerNorm(dim), ClassBoxHead(dim, classes + 1)
        init_xavier(self.encoder, self.decoder)

    def forward(
        self,
        levels: Sequence[Tensor],
        targets: Targets | None = None,
        pixel_mask: Tensor | None = None,
    ) -> Predictions:
        """One level [B, C, h, w] gives each decoder layer's predictions."""
        memory = self.encoder(levels[0], pixel_mask)
        x, stages = self.positions.new_zeros(levels[0].shape[0], *self.positions.shape), []
        for layer in self.decoder:
            stages.append(x := layer(x, self.positions, None, memory.attn_mask, memory))
        normed = self.decoder_norm(torch.stack(stages))
        logits, boxes = self.predictor.classify(normed), self.predictor.refine(normed, 0.0)
        return Predictions(PredictionSet(logits, boxes, softmax=True))

    def count_positives(self, targets: Targets) -> dict[str, int]:
        queries = len(self.positions)
        return {"decoder": targets.count_matches(queries), "queries": queries * len(targets.counts)}
