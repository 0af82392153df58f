"""The focal classification term (Lin et al., 2017), as a loss and as a matching cost."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss


@dataclass(frozen=True)
class Focal:
    """With `iou_power` above 0, the loss is IoU-aware (Cai et al., 2023).

    A matched query's target is then IoU^power · score^(1 − power) in place of 1.
    """

    alpha: float = 0.25
    gamma: float = 2.0
    iou_power: float = 0.0

    def loss(self, logits: Tensor, labels: Tensor, iou: Tensor) -> Tensor:
        """Each query's loss, from logits [..., K], labels [...] (-1: no object) and IoUs."""
        one_hot = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        if not self.iou_power:
            return sigmoid_focal_loss(logits, one_hot.float(), self.alpha, self.gamma).sum(-1)
        p = logits.sigmoid()
        target = p.detach() ** (1 - self.iou_power) * iou[..., None] ** self.iou_power
        target = target.clamp(min=0.01) * one_hot
        losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return losses.where(one_hot, p**self.gamma * losses).sum(-1)

    def cost(self, logits: Tensor) -> Tensor:
        """[..., K]: how much the loss grows when a class becomes the query's target."""
        p = logits.sigmoid()
        as_target = -self.alpha * (1 - p) ** self.gamma * (p + 1e-12).log()
        as_background = -(1 - self.alpha) * p**self.gamma * (1 - p + 1e-12).log()
        return as_target - as_background
