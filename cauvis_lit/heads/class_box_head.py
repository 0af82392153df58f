"""The layers that predict a query's class and box."""

import copy
import math

import torch
from torch import Tensor, nn

from cauvis_lit.layers.linear import MLP, Linear

_PRIOR = 0.01  # Every class's score at the start.


class ClassBoxHead(nn.Module):
    """One stage's classifier and box refinement. It runs in float32 even under autocast."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.classifier = Linear(dim, classes)
        self.box = MLP(dim, dim, dim, 4)

    def init_weights(self) -> "ClassBoxHead":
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
        return (self.deltas(queries) + anchor_logits).sigmoid()

    def deltas(self, queries: Tensor) -> Tensor:
        """Queries [..., C] give the box deltas [..., 4], which are added before the sigmoid."""
        with torch.autocast(queries.device.type, enabled=False):
            return self.box(queries.float())

    def copies(self, count: int) -> list["ClassBoxHead"]:
        """One head for each stage. As published, they start out equal and share no weights."""
        return [copy.deepcopy(self) for _ in range(count)]
