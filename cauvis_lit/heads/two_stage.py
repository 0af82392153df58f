"""A light deformable head for short runs, which leaves duplicates to NMS.

Each box is matched to several queries, as in DETA (Ouyang-Zhang et al., 2022), and boxes are
predicted relative to their anchors, as in LW-DETR (Chen et al., 2024). Nothing in it depends on the
input's size or on a position within it, so it can train on crops and detect in whole images.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cauvis_lit.errors import require_positive
from cauvis_lit.heads.class_box_head import ClassBoxHead
from cauvis_lit.heads.interface import Head, check_sizes
from cauvis_lit.layers.deformable import DeformableAttention, Levels
from cauvis_lit.layers.linear import MLP, Linear, autocast_once
from cauvis_lit.layers.position import cell_centres
from cauvis_lit.layers.sampling.plain import Shapes
from cauvis_lit.layers.transformer import EncoderLayer
from cauvis_lit.structures import Predictions, PredictionSet, Targets

_QUERY_MATCHES = 3  # For each box.
_ANCHOR_CELLS = 3  # The side of a cell's anchor.
_MAX_LOG_SCALE = 4.0
_MIN_ANCHOR = 1e-3


class TwoStage(Head):
    """Every cell proposes a box, and a decoder without self-attention refines the best ones.

    Args:
        channels: The width of each level; all are equal.
        classes: The number of classes.
        queries: The most proposals that the decoder refines. An object takes several.
        encoder_layers: The encoder's depth.
        decoder_layers: The decoder's depth.
        hidden: The width inside the feed-forward networks.
        heads: Attention heads.
        points: The points that a head samples in each level.
        cell_matches: How many cells each box is matched to.
    """

    takes_crops = True
    static_methods = ("encode", "decode")

    def __init__(
        self,
        channels: Sequence[int],
        classes: int,
        queries: int = 300,
        encoder_layers: int = 1,
        decoder_layers: int = 2,
        hidden: int = 512,
        heads: int = 8,
        points: int = 4,
        cell_matches: int = 4,
    ) -> None:
        super().__init__()
        dim = channels[0]
        check_sizes(dim, queries, encoder_layers, decoder_layers, hidden, heads)
        require_positive("model.head", points=points, cell_matches=cell_matches)
        self.queries, self.points, self.cell_matches = queries, points, cell_matches

        def layer() -> EncoderLayer:
            attention = DeformableAttention(dim, heads, len(channels), points)
            return EncoderLayer(attention, MLP(dim, hidden, dim).init_xavier(), dim)

        self.level_embedding = nn.Parameter(torch.randn(len(channels), dim))
        self.encoder = nn.ModuleList(layer() for _ in range(encoder_layers))
        self.size_embedding = Linear(2, dim)
        self.decoder = nn.ModuleList(layer() for _ in range(decoder_layers))
        self.proposer = ClassBoxHead(dim, classes).init_weights()
        self.predictors = nn.ModuleList(self.proposer.copies(decoder_layers))

    def forward(self, levels: Sequence[Tensor], targets: Targets | None = None) -> Predictions:
        """Levels [B, C, h, w] give the decoder's predictions and those of all cells."""
        shapes = tuple((level.shape[2], level.shape[3]) for level in levels)
        geometry, anchors = _geometry(shapes, self.points, levels[0].device)
        memory = self.encode(levels, geometry, anchors)
        logits, boxes = self.proposer.classify(memory), move(anchors, self.proposer.deltas(memory))
        best = logits.detach().amax(-1).topk(min(self.queries, len(anchors))).indices[..., None]
        chosen = (x.detach().gather(1, best.expand(-1, -1, x.shape[2])) for x in (memory, boxes))
        refined = self.decode(autocast_once(memory), geometry, *chosen)
        return Predictions(
            PredictionSet(*refined, repeats=_QUERY_MATCHES),
            cells=PredictionSet(logits[None], boxes[None], repeats=self.cell_matches),
        )

    def count_positives(self, targets: Targets) -> dict[str, int]:
        return {
            "decoder": sum(min(_QUERY_MATCHES * n, self.queries) for n in targets.counts),
            "cells": self.cell_matches * sum(targets.counts),
        }

    def encode(self, levels: Sequence[Tensor], geometry: Levels, anchors: Tensor) -> Tensor:
        """Levels [B, C, h, w] give the memory [B, N, C]."""
        x = torch.cat([level.flatten(2).mT for level in levels], 1)
        pairs = zip(self.level_embedding, geometry.shapes, strict=True)
        position = torch.cat([embedding.expand(h * w, -1) for embedding, (h, w) in pairs])
        for layer in self.encoder:
            x = layer(x, position, anchors[None, :, :2], x, geometry)
        return x

    def decode(
        self, memory: Tensor, geometry: Levels, x: Tensor, anchors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Queries x [B, Q, C] at anchors [B, Q, 4] give each stage's logits and boxes."""
        logits, boxes = [], []
        for layer, predictor in zip(self.decoder, self.predictors, strict=True):
            assert isinstance(predictor, ClassBoxHead)
            anchors = anchors.detach().clamp(_MIN_ANCHOR, 1.0)
            log_size = (anchors[..., 2:] * geometry.sizes[0] / _ANCHOR_CELLS).log()
            x = layer(x, self.size_embedding(log_size), anchors, memory, geometry)
            logits.append(predictor.classify(x))
            boxes.append(anchors := move(anchors, predictor.deltas(x)))
        return torch.stack(logits), torch.stack(boxes)


def move(anchors: Tensor, deltas: Tensor) -> Tensor:
    """cxcywh anchors [..., 4], shifted in units of their size and scaled by exp(delta)."""
    (centre, size), (shift, scale) = anchors.split(2, -1), deltas.split(2, -1)
    scale = scale.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
    return torch.cat([centre + shift * size, size * scale], -1)


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)  # Training may use what validation has cached.
def _geometry(shapes: Shapes, points: int, device: torch.device) -> tuple[Levels, Tensor]:
    """The levels, and the anchors [N, 4] of all their cells."""
    anchors = [
        torch.cat([cell_centres(h, w), _ANCHOR_CELLS / torch.tensor([w, h]).expand(h * w, 2)], 1)
        for h, w in shapes
    ]
    return Levels.of(shapes, points, device), torch.cat(anchors).to(device)
