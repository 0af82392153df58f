"""Muon (Jordan et al., 2024): a matrix moves along its momentum, made nearly orthogonal."""

from typing import Any

import torch
from torch import Tensor, nn

from cauvis_lit.distributed.gpus import has_native_bf16

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.775, 2.0315  # Five rounds of it take singular values to about 1.
_ADAM_RMS = 0.2  # Of AdamW's step at a rate of 1. Matching it lets one rate serve both.
_LEAST_SIDE = 32


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except for the groups marked `muon`.

    PyTorch's `Muon` would be a second optimiser to save and resume. It also takes one matrix at a
    time, and always in bf16, at which most processors are slow.
    """

    def step(self, closure: Any = None) -> Any:
        result = closure() if closure else None
        for group in self.param_groups:
            # A `GradScaler` leaves it to us to skip a step. AdamW does so without a wait.
            if group.get("muon") and getattr(self, "found_inf", False):
                return result
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for matrix in group["params"] if group.get("muon") else ():
                if matrix.grad is not None:
                    by_shape.setdefault(matrix.shape, []).append(matrix)
            for alike in by_shape.values():
                self._move(alike, group["lr"], group["weight_decay"])
        super().step()
        return result

    @torch.no_grad()
    def _move(self, matrices: list[Any], rate: float, decay: float) -> None:
        grads = [matrix.grad for matrix in matrices]
        for matrix in matrices:
            matrix.grad = None  # So that AdamW passes it over.
            if not self.state[matrix]:  # AdamW loads no state without a step.
                self.state[matrix] = {"step": torch.zeros(()), "exp_avg": torch.zeros_like(matrix)}
        means = [self.state[matrix]["exp_avg"] for matrix in matrices]
        torch._foreach_lerp_(means, grads, 1 - _MOMENTUM)
        steps = orthogonalise(torch.stack(grads).lerp_(torch.stack(means), _MOMENTUM))
        torch._foreach_mul_(matrices, 1 - rate * decay)
        size = rate * _ADAM_RMS * max(steps.shape[1:]) ** 0.5
        torch._foreach_add_(matrices, steps.unbind(), alpha=-size)


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """The weights that suit Muon: those of linear layers, but not of a class's or a box's last."""
    return [
        layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and not name.endswith("classifier")
        if min(layer.weight.shape) >= _LEAST_SIDE
    ]


def orthogonalise(x: Tensor) -> Tensor:
    """Matrices [N, rows, columns] keep their singular vectors, and get singular values near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT.contiguous()
    a, b, c = _QUINTIC
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if has_native_bf16(x.device):
        x = x.bfloat16()
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()
