"""Denoising (Li et al., 2022; Zhang et al., 2023): queries made from noisy ground truth."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from cauvis_lit.errors import require_fraction, require_not_negative, require_positive
from cauvis_lit.layers.boxes import inverse_sigmoid
from cauvis_lit.layers.linear import autocast_once
from cauvis_lit.structures import BACKGROUND, PADDING, Predictions, PredictionSet, Targets


class DenoisingQueries(NamedTuple):
    content: Tensor  # [B, D, C]
    anchors: Tensor  # [B, D, 4]
    match: Tensor  # [B, D]
    groups: Tensor  # [D], or [B, 1, D] where each image has its own

    def attn_mask(self, matching: int) -> Tensor:
        """The attention mask [..., D + Q, D + Q], where Q matching queries follow these D.

        Every query attends to the matching queries. Only its own group attends to a denoising
        query, which would otherwise leak the ground truth.
        """
        groups = F.pad(self.groups, (0, matching), value=-1)[..., None, :]
        return (groups.mT == groups) | (groups == -1)


class Denoiser(nn.Module):
    """Each group has a positive query for each box, and a negative one with more noise.

    Args:
        dim: The width of a query.
        classes: The number of classes.
        pairs: The budget of query pairs. There are pairs // n groups, and at least 1, where n is
            the largest number of boxes in an image of the forward pass.
        label_noise: The fraction of labels that are replaced by random ones.
        box_noise: A positive query's edges move by up to this multiple of half the box's size, and
            a negative query's by 1 to 2 times as much.
        far_copies: Whether there are negative queries, as in DINO. DN-DETR has none.
        groups: A fixed number of groups, as in DN-DETR, in place of the one that `pairs` gives.
    """

    def __init__(
        self,
        dim: int,
        classes: int,
        pairs: int = 100,
        label_noise: float = 0.25,
        box_noise: float = 1.0,
        far_copies: bool = True,
        groups: int | None = None,
    ) -> None:
        super().__init__()
        require_positive("model.head.denoiser", pairs=pairs, groups=1 if groups is None else groups)
        require_fraction("model.head.denoiser", label_noise=label_noise)
        require_not_negative("model.head.denoiser", box_noise=box_noise)
        self.pairs, self.label_noise, self.box_noise = pairs, label_noise, box_noise
        self.copies, self.groups = 1 + far_copies, groups
        self.embedding = nn.Embedding(classes, dim)

    def count_groups(self, targets: Targets) -> int:
        return self.groups or max(1, self.pairs // max(1, *targets.counts))

    def count_positives(self, targets: Targets) -> int:
        parts = targets.unbind() if targets.seeds else [targets]
        return sum(self.count_groups(part) * sum(part.counts) for part in parts)

    def forward(self, targets: Targets) -> DenoisingQueries:
        """D queries for each image. D is a multiple of copies × pairs, so shapes seldom vary.

        A batch without boxes gets only padding, so that every weight still has a gradient.
        """
        drawn = self._draw_each(targets) if targets.seeds else self._draw(targets)
        labels, *rest = (t.to(self.embedding.weight.device, non_blocking=True) for t in drawn)
        return DenoisingQueries(
            self.embedding(labels.clamp(min=0)) * (labels >= 0)[..., None], *rest
        )

    def _draw_each(self, targets: Targets) -> tuple[Tensor, ...]:
        """Draw for each image the queries that it would get in a forward pass of its own."""
        images = []
        for seed, alone in zip(targets.seeds or (), targets.unbind(), strict=True):
            torch.default_generator.manual_seed(seed)
            *queries, groups = self._draw(alone)
            images.append([*(t[0] for t in queries), groups])
        labels, anchors, match, groups = (
            pad_sequence(list(kind), batch_first=True, padding_value=padding)
            for kind, padding in zip(zip(*images, strict=True), (-1, 0.5, PADDING, -2), strict=True)
        )
        return labels, anchors, match, groups[:, None]

    def _draw(self, targets: Targets) -> tuple[Tensor, ...]:
        """Returns labels [B, D], -1 for padding, and the other fields of `DenoisingQueries`."""
        groups, max_boxes, copies = self.count_groups(targets), max(targets.counts), self.copies
        used, block = copies * groups * max_boxes, copies * self.pairs
        shape = len(targets.counts), max(1, -(-used // block)) * block
        real = torch.arange(targets.labels.shape[1]) < torch.tensor(targets.counts)[:, None]
        image, slot = real.nonzero().unbind(1)
        # A group holds its positive queries first, and then its negative ones.
        place = torch.arange(copies * groups)[:, None] * max_boxes + slot

        labels, anchors = torch.full(shape, -1), torch.full((*shape, 4), 0.5)
        labels[image, place] = self._noisy_labels(targets.labels[real], groups)
        anchors[image, place] = self._noisy_boxes(targets.boxes[real], groups)
        # As published, DINO also treats the unused slots of an image as negative queries.
        match = torch.full(shape, BACKGROUND if copies > 1 else PADDING)
        match[image, place[::copies]] = slot
        match[:, used:] = PADDING
        group = (torch.arange(shape[1]) // max(1, copies * max_boxes)).clamp(max=groups)
        return labels, anchors, match, group

    # Both draw on the host and in MMDetection's order, so a seed gives its noise on any device.

    def _noisy_labels(self, labels: Tensor, groups: int) -> Tensor:
        noisy = labels.repeat(self.copies * groups, 1)
        redrawn = torch.rand(noisy.shape) < self.label_noise
        noisy[redrawn] = torch.randint(self.embedding.num_embeddings, (int(redrawn.sum()),))
        return noisy

    def _noisy_boxes(self, boxes: Tensor, groups: int) -> Tensor:
        shape = self.copies * groups, len(boxes), 4
        sign, distance = torch.randint(2, shape) * 2 - 1, torch.rand(shape)
        distance += torch.arange(shape[0])[:, None, None] % self.copies
        shift = sign * distance * boxes[:, 2:].repeat(1, 2) * self.box_noise / 2
        corners = (box_convert(boxes, "cxcywh", "xyxy") + shift).clamp(0, 1)
        return inverse_sigmoid(box_convert(corners, "xyxy", "cxcywh").clamp(min=0), 1e-3).sigmoid()


def decode_with_denoising(
    decode: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]],
    content: Tensor,
    anchors: Tensor,
    denoiser: Denoiser | None,
    targets: Targets | None,
) -> Predictions:
    """Decode the matching queries and, given a denoiser and targets, denoising queries with them.

    `decode` takes content [B, Q, C], anchors [B, Q, 4] and an attention mask to logits and boxes.
    """
    if denoiser is None or targets is None:
        return Predictions(PredictionSet(*decode(content, anchors, None)))
    noisy = denoiser(targets)
    first = noisy.groups.shape[-1]
    # Convert the mask to an additive one once, instead of in every layer's attention.
    attn_mask = autocast_once(torch.where(noisy.attn_mask(content.shape[1]), 0.0, -torch.inf))
    logits, boxes = decode(
        torch.cat([noisy.content, content], 1), torch.cat([noisy.anchors, anchors], 1), attn_mask
    )
    return Predictions(
        PredictionSet(logits[:, :, first:], boxes[:, :, first:]),
        denoising=PredictionSet(logits[:, :, :first], boxes[:, :, :first], noisy.match),
    )
