"""DAB-DETR (Liu et al., 2022): queries are boxes, which each decoder layer refines."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from cauvis_lit.errors import require_not_negative, require_positive
from cauvis_lit.heads.class_box_head import ClassBoxHead
from cauvis_lit.heads.denoising import Denoiser, decode_with_denoising
from cauvis_lit.heads.interface import Head, check_sizes, only_width
from cauvis_lit.layers.attention import AnchorAttention, Attention, ConditionalAttention, Memory
from cauvis_lit.layers.boxes import inverse_sigmoid
from cauvis_lit.layers.linear import MLP
from cauvis_lit.layers.position import box_encoding
from cauvis_lit.layers.transformer import (
    DecoderLayer,
    DenseEncoder,
    EncoderLayer,
    FeedForward,
    init_xavier,
)
from cauvis_lit.structures import Predictions, Targets


class DABDETR(Head):
    """With a denoiser, this is DN-DETR (Li et al., 2022).

    Args:
        channels: The width of its one level.
        classes: The number of classes.
        denoiser: Adds denoising queries in training.
        queries: The learned anchor boxes.
        patterns: The number of learned content embeddings. Each anchor gets a query for each.
            With 0, it gets one query, whose content starts at zero.
        encoder_layers: The encoder's depth.
        decoder_layers: The decoder's depth.
        hidden: The width inside the feed-forward networks.
        heads: Attention heads.
        dropout: In the attention, the feed-forward networks and their outputs.
        temperature: The temperature of the map's sine position encoding.
    """

    takes_padding = True

    def __init__(
        self,
        channels: Sequence[int],
        classes: int,
        denoiser: Callable[[int, int], Denoiser] | None = None,
        queries: int = 300,
        patterns: int = 0,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        hidden: int = 2048,
        heads: int = 8,
        dropout: float = 0.0,
        temperature: float = 20.0,
    ) -> None:
        super().__init__()
        dim = only_width(channels)
        check_sizes(dim, queries, encoder_layers, decoder_layers, hidden, heads, dropout)
        require_positive("model.head", temperature=temperature)
        require_not_negative("model.head", patterns=patterns)

        def other_arguments() -> tuple[nn.Module, int, float]:
            return FeedForward(dim, hidden, nn.PReLU(), dropout), dim, dropout

        sizes = dim, heads, dropout
        layers = (
            EncoderLayer(Attention(*sizes), *other_arguments()) for _ in range(encoder_layers)
        )
        self.encoder = DenseEncoder(layers, temperature, scale=MLP(dim, dim, dim))
        self.decoder = nn.ModuleList(
            DecoderLayer(
                ConditionalAttention(*sizes), AnchorAttention(*sizes, n == 0), *other_arguments()
            )
            for n in range(decoder_layers)
        )
        self.anchor_position, self.reference_size = MLP(2 * dim, dim, dim), MLP(dim, dim, 2)
        self.anchor_scale = MLP(dim, dim, dim) if decoder_layers > 1 else None
        init_xavier(self)
        self.anchor_logits = nn.Parameter(torch.randn(queries, 4))
        self.patterns = nn.Parameter(torch.randn(patterns, dim)) if patterns else None
        self.denoiser = denoiser(dim, classes) if denoiser else None
        self.decoder_norm, self.predictor = (
            nn.LayerNorm(dim),
            ClassBoxHead(dim, classes).init_weights(),
        )
        self.dim, self.queries = dim, queries * max(1, patterns)

    def forward(
        self,
        levels: Sequence[Tensor],
        targets: Targets | None = None,
        pixel_mask: Tensor | None = None,
    ) -> Predictions:
        """One level [B, C, h, w] gives the prediction sets; with targets, the denoising set too."""
        anchors = self.anchor_logits.sigmoid()
        patterns = anchors.new_zeros(1, self.dim) if self.patterns is None else self.patterns
        pairs = patterns.repeat(1, len(anchors)).view(-1, self.dim), anchors.tile(len(patterns), 1)
        x, anchors = (t.expand(levels[0].shape[0], -1, -1) for t in pairs)
        decode = partial(self._decode, self.encoder(levels[0], pixel_mask))
        return decode_with_denoising(decode, x, anchors, self.denoiser, targets)

    def count_positives(self, targets: Targets) -> dict[str, int]:
        denoising = self.denoiser.count_positives(targets) if self.denoiser else 0
        return {"decoder": targets.count_matches(self.queries), "denoising": denoising}

    def _decode(
        self, memory: Memory, x: Tensor, anchors: Tensor, attn_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        stages: list[Tensor] = []
        starts = [anchors]
        for layer in self.decoder:
            encoding = box_encoding(anchors, self.dim)
            centre = encoding[..., : self.dim]
            if stages and self.anchor_scale:
                centre = centre * self.anchor_scale(x)
            # A wide anchor's attention spreads along x, and a tall one's along y.
            modulation = self.reference_size(x).float().sigmoid() / anchors[..., 2:]
            centre = (centre.unflatten(-1, (2, -1)) * modulation.flip(-1)[..., None]).flatten(-2)
            stages.append(x := layer(x, self.anchor_position(encoding), attn_mask, centre, memory))
            if len(stages) < len(self.decoder):
                starts.append(self.predictor.refine(x, inverse_sigmoid(anchors, 1e-5)))
                anchors = starts[-1].detach()
        normed = self.decoder_norm(torch.stack(stages))
        boxes = self.predictor.refine(normed, inverse_sigmoid(torch.stack(starts), 1e-3))
        return self.predictor.classify(normed), boxes
