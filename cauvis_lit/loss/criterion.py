"""The set loss: classification, L1 and GIoU terms for every stage of every prediction set."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cauvis_lit.errors import require_fraction, require_not_negative, require_positive
from cauvis_lit.layers.boxes import overlaps
from cauvis_lit.loss.focal import Focal
from cauvis_lit.loss.matcher import HungarianMatcher
from cauvis_lit.loss.softmax import Softmax
from cauvis_lit.structures import PADDING, Predictions, PredictionSet, Targets

TERMS = ("class", "l1", "giou")


@dataclass(frozen=True)
class SetLoss:
    """DINO's weights are the defaults. `softmax` replaces `focal` for a head that has one."""

    class_weight: float = 1.0
    l1_weight: float = 5.0
    giou_weight: float = 2.0
    focal: Focal = field(default_factory=Focal)
    matcher: HungarianMatcher = field(default_factory=HungarianMatcher)
    softmax: Softmax = field(default_factory=Softmax)

    def __post_init__(self) -> None:
        weights = {f"{term}_weight": getattr(self, f"{term}_weight") for term in TERMS}
        require_not_negative("model.loss", **weights)
        require_not_negative("model.loss.focal", **vars(self.focal))
        require_fraction("model.loss.focal", iou_power=self.focal.iou_power)
        require_not_negative("model.loss.matcher", **vars(self.matcher))
        require_positive("model.loss.softmax", **vars(self.softmax))

    def __call__(
        self, predictions: Predictions, targets: Targets, positives: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """For each set, its weighted `TERMS` at each stage as [S, 3], divided by its positives."""
        sets = predictions.present()
        targets = targets.on(predictions.decoder.boxes.device)
        matches, losses = self._match(sets, targets), {}
        for softmax in {item.softmax for item in sets.values()}:
            group = {name: item for name, item in sets.items() if item.softmax == softmax}
            for name, terms in self._terms(group, matches, targets).items():
                losses[name] = terms / (positives[name] + (positives[name] == 0))
                if softmax:
                    total = self.softmax.total_weight(positives[name], positives["queries"])
                    losses[name] = torch.cat([terms[:, :1] / total, losses[name][:, 1:]], 1)
        return {name: losses[name] for name in sets}

    def _classifier(self, item: PredictionSet) -> Focal | Softmax:
        return self.softmax if item.softmax else self.focal

    @torch.no_grad()
    def _match(self, sets: Mapping[str, PredictionSet], targets: Targets) -> dict[str, Tensor]:
        """Each set's match [S, B, Q]. Sets of the same shape share one call of the matcher."""
        matches = {
            name: item.match.expand(item.logits.shape[:3])
            for name, item in sets.items()
            if item.match is not None
        }
        groups: dict[tuple[int, int], list[str]] = {}
        for name, item in sets.items():
            if item.match is None:
                groups.setdefault((item.boxes.shape[2], item.repeats), []).append(name)
        for (_, repeats), names in groups.items():
            items = [sets[name] for name in names]
            class_costs = torch.cat([self._classifier(item).cost(item.logits) for item in items])
            costs = self.matcher.costs(class_costs, torch.cat([i.boxes for i in items]), targets)
            match = self.matcher.assign(costs, targets.counts, repeats)
            stages = [len(item.logits) for item in items]
            matches |= dict(zip(names, match.split(stages), strict=True))
        return matches

    def _terms(
        self, sets: Mapping[str, PredictionSet], matches: Mapping[str, Tensor], targets: Targets
    ) -> dict[str, Tensor]:
        """Each set's sums [S, 3]. All queries go through at once, which takes few operators."""
        parts = [(item.logits, item.boxes, matches[name]) for name, item in sets.items()]
        logits, boxes, match = (
            torch.cat([t.transpose(0, 1).flatten(1, 2) for t in kind], 1)
            for kind in zip(*parts, strict=True)
        )
        # Every query is scored and then masked: picking the matched ones would vary the shapes.
        matched, slots = match >= 0, match.clamp(min=0)
        labels = targets.labels.gather(1, slots).where(matched, -1)
        target_boxes = targets.boxes.gather(1, slots[..., None].expand_as(boxes))
        iou, giou = overlaps(boxes, target_boxes)
        class_loss = self._classifier(next(iter(sets.values()))).loss(logits, labels, iou.detach())
        terms = (
            self.class_weight * class_loss * (match != PADDING),
            self.l1_weight * (boxes - target_boxes).abs().sum(-1) * matched,
            self.giou_weight * (1 - giou) * matched,
        )
        sizes = [item.boxes.shape[0] * item.boxes.shape[2] for item in sets.values()]
        by_set = torch.stack(terms).split(sizes, 2)
        return {
            name: part.unflatten(2, (len(item.boxes), -1)).sum((1, 3)).T
            for (name, item), part in zip(sets.items(), by_set, strict=True)
        }
