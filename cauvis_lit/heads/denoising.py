"""Denoising (Li et al., 2022; Zhang et al., 2023): queries made from true boxes, with noise."""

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


class NoisyQueries(NamedTuple):
    content: Tensor  # [B, D, C]
    anchors: Tensor  # [B, D, 4]
    match: Tensor  # [B, D]
    groups: Tensor  # [D], or [B, 1, D] where each image has its own

    def visibility(self, matching: int) -> Tensor:
        """Who may read whom, [..., D + Q, D + Q], when Q matching queries follow these.

        All read the matching queries. A noisy query is read by its own group alone, since it
        gives a true box away.
        """
        groups = F.pad(self.groups, (0, matching), value=-1)[..., None, :]
        return (groups.mT == groups) | (groups == -1)


class Denoiser(nn.Module):
    """In each group, a box gets a near copy that must find it and a far one that must not.

    Args:
        dim: The width of a query.
        classes: The number of classes.
        pairs: Groups = pairs // the most boxes of an image in the forward pass, and at least 1.
        label_noise: The share of labels that is drawn anew.
        box_noise: A near copy's edges move by up to this many half sides; a far one's by 1 to 2
            times that.
        far_copies: Whether there are far copies, as in DINO. DN-DETR has none.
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

    def forward(self, targets: Targets) -> NoisyQueries:
        """D queries for each image. D is a multiple of copies × pairs, so shapes seldom vary.

        A batch without boxes gets padding alone, and so every weight still has a gradient.
        """
        drawn = self._draw_each(targets) if targets.seeds else self._draw(targets)
        labels, *rest = (t.to(self.embedding.weight.device, non_blocking=True) for t in drawn)
        return NoisyQueries(self.embedding(labels.clamp(min=0)) * (labels >= 0)[..., None], *rest)

    def _draw_each(self, targets: Targets) -> tuple[Tensor, ...]:
        """For each image, what it would get in a forward pass of its own."""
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
        """On the host: labels [B, D], -1 for padding, and the other fields of `NoisyQueries`."""
        groups, most, copies = self.count_groups(targets), max(targets.counts), self.copies
        used, block = copies * groups * most, copies * self.pairs
        shape = len(targets.counts), max(1, -(-used // block)) * block
        real = torch.arange(targets.labels.shape[1]) < torch.tensor(targets.counts)[:, None]
        image, slot = real.nonzero().unbind(1)
        # A group holds every box's near copy, and then the far ones.
        place = torch.arange(copies * groups)[:, None] * most + slot

        labels, anchors = torch.full(shape, -1), torch.full((*shape, 4), 0.5)
        labels[image, place] = self._noisy_labels(targets.labels[real], groups)
        anchors[image, place] = self._noisy_boxes(targets.boxes[real], groups)
        # As published, DINO also takes the places of an image's missing boxes as far copies.
        match = torch.full(shape, BACKGROUND if copies > 1 else PADDING)
        match[image, place[::copies]] = slot
        match[:, used:] = PADDING
        group = (torch.arange(shape[1]) // max(1, copies * most)).clamp(max=groups)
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


def decode_beside_noise(
    decode: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]],
    content: Tensor,
    anchors: Tensor,
    denoiser: Denoiser | None,
    targets: Targets | None,
) -> Predictions:
    """Decode the matching queries and, given a denoiser and targets, noisy ones in the same pass.

    `decode` takes content [B, Q, C], anchors [B, Q, 4] and who may read whom to logits and boxes.
    """
    if denoiser is None or targets is None:
        return Predictions(PredictionSet(*decode(content, anchors, None)))
    noisy = denoiser(targets)
    first = noisy.groups.shape[-1]
    # As scores to add, which each layer's attention would otherwise make of it again.
    visible = autocast_once(torch.where(noisy.visibility(content.shape[1]), 0.0, -torch.inf))
    logits, boxes = decode(
        torch.cat([noisy.content, content], 1), torch.cat([noisy.anchors, anchors], 1), visible
    )
    return Predictions(
        PredictionSet(logits[:, :, first:], boxes[:, :, first:]),
        denoising=PredictionSet(logits[:, :, :first], boxes[:, :, :first], noisy.match),
    )
