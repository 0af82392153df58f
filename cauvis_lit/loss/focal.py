"""The focal classification term (Lin et al., 2017), as a loss and as a matching cost."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss


@dataclass(frozen=True)
class Focal:
    alpha: float = 0.25
    gamma: float = 2.0

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Logits [..., K] and labels [...], negative for no object, give each query's loss."""
        hot = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        return sigmoid_focal_loss(logits, hot.float(), self.alpha, self.gamma).sum(-1)

    def cost(self, logits: Tensor) -> Tensor:
        """[..., K]: how much the loss grows when a class becomes the query's target."""
        p = logits.sigmoid()
        as_target = -self.alpha * (1 - p) ** self.gamma * (p + 1e-12).log()
        as_background = -(1 - self.alpha) * p**self.gamma * (1 - p + 1e-12).log()
        return as_target - as_background
