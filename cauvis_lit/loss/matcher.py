"""Matches queries to ground-truth boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cauvis_lit.layers.boxes import overlaps
from cauvis_lit.structures import BACKGROUND, Targets


@dataclass(frozen=True)
class HungarianMatcher:
    """Finds the assignment with the lowest cost, separately for each stage and image."""

    class_weight: float = 2.0
    l1_weight: float = 5.0
    giou_weight: float = 2.0

    def costs(self, class_costs: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
        """Class costs [S, B, Q, K] and boxes [S, B, Q, 4] give the costs [S, B, M, Q]."""
        predicted, target = boxes[:, :, None], targets.boxes[:, :, None]
        class_cost = class_costs.mT.take_along_dim(targets.labels[None, :, :, None], 2)
        l1 = (predicted - target).abs().sum(-1)  # `torch.cdist` is very slow at this on a GPU.
        _, giou = overlaps(predicted, target)
        return self.class_weight * class_cost + self.l1_weight * l1 - self.giou_weight * giou

    def assign(self, costs: Tensor, counts: Sequence[int], repeats: int = 1) -> Tensor:
        """Costs [S, B, M, Q] give each query's box slot, or BACKGROUND, as [S, B, Q].

        Each box gets `repeats` queries. Only here does a training step wait for its device.
        """
        # SciPy refuses costs that are not finite. The loss then isn't either, and ends the run.
        on_host = costs.nan_to_num(0, 0, 0).cpu().numpy()
        stages, images, _, queries = on_host.shape
        match = np.full((stages, images, queries), BACKGROUND)
        for stage, image in np.ndindex(stages, images):
            rows = on_host[stage, image, : counts[image]].repeat(repeats, 0)
            slots, chosen = linear_sum_assignment(rows)
            match[stage, image, chosen] = slots // repeats
        return torch.from_numpy(match).to(costs.device, non_blocking=True)
