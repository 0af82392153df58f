"""The layers that read a class and a box from a query."""

import copy
import math

import torch
from torch import Tensor, nn

from cauvis_lit.layers.linear import MLP, Linear

_PRIOR = 0.01  # Every class's score at the start.


class Predictor(nn.Module):
    """One stage's classifier and box refinement. It keeps to float32 under autocast."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.classifier = Linear(dim, classes)
        self.box = MLP(dim, dim, dim, 4)

    def at_rest(self) -> "Predictor":
        """Start with low sigmoid scores, and with boxes that stay on their anchors."""
        nn.init.constant_(self.classifier.bias, math.log(_PRIOR / (1 - _PRIOR)))
        for parameter in self.box[-1].parameters():
            nn.init.zeros_(parameter)
        return self

    def classify(self, queries: Tensor) -> Tensor:
        """Queries [B, Q, C] give logits [B, Q, K]."""
        with torch.autocast(queries.device.type, enabled=False):
            return self.classifier(queries.float())

    def refine(self, queries: Tensor, anchor_logits: Tensor | float) -> Tensor:
        """Queries [B, Q, C] move their anchors, given before the sigmoid, to boxes [B, Q, 4]."""
        return (self.shifts(queries) + anchor_logits).sigmoid()

    def shifts(self, queries: Tensor) -> Tensor:
        """What queries [..., C] add to their anchors before the sigmoid, as [..., 4]."""
        with torch.autocast(queries.device.type, enabled=False):
            return self.box(queries.float())

    def copies(self, count: int) -> list["Predictor"]:
        """Predictors that start out equal, as the published ones do, and learn apart."""
        return [copy.deepcopy(self) for _ in range(count)]
