"""DINO (Zhang et al., 2023): a deformable encoder proposes boxes, and a decoder refines them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cauvis_lit.errors import UserError, require_not_negative, require_positive
from cauvis_lit.heads.class_box_head import ClassBoxHead
from cauvis_lit.heads.denoising import Denoiser, decode_with_denoising
from cauvis_lit.heads.interface import Head, check_sizes
from cauvis_lit.layers.attention import Attention
from cauvis_lit.layers.boxes import inverse_sigmoid
from cauvis_lit.layers.deformable import DeformableAttention, Levels
from cauvis_lit.layers.linear import MLP, Linear, autocast_once
from cauvis_lit.layers.position import box_encoding, cell_centres, map_encoding
from cauvis_lit.layers.sampling.plain import Shapes
from cauvis_lit.layers.transformer import DecoderLayer, EncoderLayer
from cauvis_lit.structures import Predictions, PredictionSet, Targets

_BOX_EPS, _ANCHOR_EPS = 1e-5, 1e-3  # The ε of the inverse sigmoid, for each use.
_MAX_LOGIT = -math.log(_BOX_EPS)


class _Geometry(NamedTuple):
    """Tensors that depend only on the levels' shapes. N counts the cells of all levels."""

    levels: Levels
    encodings: list[Tensor]  # [h × w, C] for each level
    centres: Tensor  # [1, N, 2]
    anchor_logits: Tensor  # [N, 4]
    valid: Tensor  # [N, 1]: whether the cell is far enough from the edge to propose a box


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)  # Training may use what validation has cached.
def _geometry(shapes: Shapes, dim: int, points: int, device: torch.device) -> _Geometry:
    levels = [cell_centres(*shape) for shape in shapes]
    anchors = torch.cat(
        [torch.cat([xy, torch.full_like(xy, 0.05 * 2**n)], 1) for n, xy in enumerate(levels)]
    )
    valid = ((anchors > 0.01) & (anchors < 0.99)).all(1, keepdim=True)
    return _Geometry(
        Levels.of(shapes, points, device),
        [map_encoding(torch.ones(shape), dim, temperature=20).to(device) for shape in shapes],
        torch.cat(levels)[None].to(device),
        anchors.logit().where(valid, torch.inf).to(device),
        valid.to(device),
    )


class DINO(Head):
    """The published head.

    Args:
        channels: The width of each level; all are equal.
        classes: The number of classes.
        denoiser: Adds denoising queries in training.
        queries: How many of the encoder's proposals the decoder refines.
        encoder_layers: The encoder's depth.
        decoder_layers: The decoder's depth.
        hidden: The width inside the feed-forward networks.
        heads: Attention heads.
        points: The points that a head samples in each level.
        cell_matches: If above 0, the proposal loss covers all encoder tokens, not only the top
            ones, and an auxiliary one-to-many head matches each box to this many tokens.
    """

    static_methods = ("encode", "decode")

    def __init__(
        self,
        channels: Sequence[int],
        classes: int,
        denoiser: Callable[[int, int], Denoiser] | None = None,
        queries: int = 900,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        hidden: int = 2048,
        heads: int = 8,
        points: int = 4,
        cell_matches: int = 0,
    ) -> None:
        super().__init__()
        dim = channels[0]
        check_sizes(dim, queries, encoder_layers, decoder_layers, hidden, heads)
        require_positive("model.head", points=points)
        self.dim, self.points = dim, points
        attention = functools.partial(DeformableAttention, dim, heads, len(channels), points)

        self.level_embedding = nn.Parameter(torch.randn(len(channels), dim))
        self.encoder = nn.ModuleList(
            EncoderLayer(attention(), MLP(dim, hidden, dim).init_xavier(), dim)
            for _ in range(encoder_layers)
        )
        self.proposal_projection, self.proposal_norm = Linear(dim, dim), nn.LayerNorm(dim)
        self.content = nn.Parameter(torch.empty(queries, dim))
        self.denoiser = denoiser(dim, classes) if denoiser else None
        self.anchor_position = MLP(2 * dim, dim, dim).init_xavier()
        self.decoder = nn.ModuleList(
            DecoderLayer(
                Attention(dim, heads), attention(), MLP(dim, hidden, dim).init_xavier(), dim
            )
            for _ in range(decoder_layers)
        )
        self.decoder_norm = nn.LayerNorm(dim)
        self.proposer = ClassBoxHead(dim, classes).init_weights()
        self.predictors = nn.ModuleList(self.proposer.copies(decoder_layers))
        for weight in (self.content, self.proposal_projection.weight):
            nn.init.xavier_uniform_(weight)
        require_not_negative("model.head", cell_matches=cell_matches)
        self.cell_matches = cell_matches
        if cell_matches:
            self.cell_predictor = ClassBoxHead(dim, classes).init_weights()

    def forward(self, levels: Sequence[Tensor], targets: Targets | None = None) -> Predictions:
        """Levels [B, C, h, w] give the prediction sets; with targets, the denoising set too."""
        shapes = tuple((level.shape[2], level.shape[3]) for level in levels)
        geometry = _geometry(shapes, self.dim, self.points, levels[0].device)
        memory = self.encode(levels, geometry)
        proposals = self._propose(memory, geometry)
        queries, anchors = self.content.expand(memory.shape[0], -1, -1), proposals.boxes[0].detach()
        decode = functools.partial(self.decode, autocast_once(memory), geometry.levels)
        sets = decode_with_denoising(decode, queries, anchors, self.denoiser, targets)
        if targets is None or not self.cell_matches:
            return Predictions(sets.decoder, proposals, sets.denoising)
        cells = self._proposal_features(memory, geometry.valid)
        one_to_one, one_to_many = (
            PredictionSet(p.classify(cells)[None], p.refine(cells, geometry.anchor_logits)[None])
            for p in (self.proposer, self.cell_predictor)
        )
        return Predictions(
            sets.decoder,
            one_to_one,
            sets.denoising,
            one_to_many._replace(repeats=self.cell_matches),
        )

    def count_positives(self, targets: Targets) -> dict[str, int]:
        matched = targets.count_matches(len(self.content))
        denoising = self.denoiser.count_positives(targets) if self.denoiser else 0
        counts = {"decoder": matched, "proposals": matched, "denoising": denoising}
        if self.cell_matches:
            boxes = sum(targets.counts)
            counts |= {"proposals": boxes, "cells": self.cell_matches * boxes}
        return counts

    def encode(self, levels: Sequence[Tensor], geometry: _Geometry) -> Tensor:
        """Levels [B, C, h, w] give the memory [B, N, C]."""
        x = torch.cat([level.flatten(2).mT for level in levels], 1)
        pairs = zip(geometry.encodings, self.level_embedding, strict=True)
        position = torch.cat([encoding + embedding for encoding, embedding in pairs])
        for layer in self.encoder:
            x = layer(x, position, geometry.centres, x, geometry.levels)
        return x

    def _propose(self, memory: Tensor, geometry: _Geometry) -> PredictionSet:
        """Select the top-scoring tokens. All are ranked, but only these need a gradient."""
        if memory.shape[1] < len(self.content):
            raise UserError(
                f"model.head.queries: {len(self.content)} is more than the {memory.shape[1]} "
                "cells that this data.image_size gives"
            )

        # Not `no_grad`: autocast's cache could hand its casts of the weights on to the second call.
        scores = (
            self.proposer.classify(self._proposal_features(memory, geometry.valid))
            .detach()
            .amax(-1)
        )
        best = scores.topk(len(self.content)).indices
        cells = memory.gather(1, best[..., None].expand(-1, -1, self.dim))
        chosen = self._proposal_features(cells, geometry.valid[best])
        boxes = self.proposer.refine(chosen, geometry.anchor_logits[best])
        return PredictionSet(self.proposer.classify(chosen)[None], boxes[None])

    def _proposal_features(self, cells: Tensor, valid: Tensor) -> Tensor:
        return self.proposal_norm(self.proposal_projection(cells * valid).float())

    def decode(
        self, memory: Tensor, levels: Levels, x: Tensor, anchors: Tensor, attn_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Queries x [B, Q, C] at anchors [B, Q, 4] give each stage's logits and boxes."""
        logits, boxes, anchor_logits = [], [], inverse_sigmoid(anchors, _BOX_EPS)
        for layer, predictor in zip(self.decoder, self.predictors, strict=True):
            assert isinstance(predictor, ClassBoxHead)
            position = self.anchor_position(box_encoding(anchors, self.dim))
            x = layer(x, position, attn_mask, anchors, memory, levels)
            normed = self.decoder_norm(x)
            logits.append(predictor.classify(normed))
            # As published, the next anchors come from the queries before the norm.
            deltas, next_deltas = predictor.deltas(torch.stack([normed, x])).unbind()
            # Look forward twice: this stage's loss also reaches the stage that set its anchors.
            boxes.append(deltas + F.hardtanh(anchor_logits, -_MAX_LOGIT, _MAX_LOGIT))
            anchor_logits = next_deltas + inverse_sigmoid(anchors, _ANCHOR_EPS)
            anchors = anchor_logits.detach().sigmoid()
        return torch.stack(logits), torch.stack(boxes).sigmoid()
