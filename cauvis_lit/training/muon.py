"""Muon (Jordan et al., 2024): each weight matrix is updated with its orthogonalised momentum."""

from typing import Any

import torch
from torch import Tensor, nn

from cauvis_lit.distributed.gpus import has_native_bf16
from cauvis_lit.utils.private_apis import foreach_add_, foreach_lerp_, foreach_mul_

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # Five iterations bring singular values near 1.
_ADAM_RMS = 0.2  # The RMS of AdamW's update. Muon matches it, so both can use one rate.
_MIN_SIDE = 32


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except for the groups marked `muon`.

    PyTorch's `Muon` would be a second optimiser to save and resume. It also takes one matrix at a
    time, and always uses bf16, which is slow on most CPUs.
    """

    def step(self, closure: Any = None) -> Any:
        result = closure() if closure else None
        for group in self.param_groups:
            # `GradScaler` expects a fused optimiser to skip an overflowed step itself.
            if group.get("muon") and getattr(self, "found_inf", False):
                return result
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for matrix in group["params"] if group.get("muon") else ():
                if matrix.grad is not None:
                    by_shape.setdefault(matrix.shape, []).append(matrix)
            for same_shape in by_shape.values():
                self._update(same_shape, group["lr"], group["weight_decay"])
        super().step()
        return result

    @torch.no_grad()
    def _update(self, matrices: list[Any], rate: float, decay: float) -> None:
        grads = [matrix.grad for matrix in matrices]
        for matrix in matrices:
            matrix.grad = None  # So that AdamW skips it.
            if not self.state[matrix]:  # AdamW cannot load a state that lacks `step`.
                self.state[matrix] = {"step": torch.zeros(()), "exp_avg": torch.zeros_like(matrix)}
        momenta = [self.state[matrix]["exp_avg"] for matrix in matrices]
        foreach_lerp_(momenta, grads, 1 - _MOMENTUM)
        steps = orthogonalise(torch.stack(grads).lerp_(torch.stack(momenta), _MOMENTUM))
        foreach_mul_(matrices, 1 - rate * decay)
        size = rate * _ADAM_RMS * max(steps.shape[1:]) ** 0.5
        foreach_add_(matrices, steps.unbind(), alpha=-size)


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """The weights that suit Muon: those of linear layers, except the class and box outputs."""
    return [
        layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and not name.endswith("classifier")
        if min(layer.weight.shape) >= _MIN_SIDE
    ]


def orthogonalise(x: Tensor) -> Tensor:
    """Matrices [N, rows, columns] keep their singular vectors, and get singular values near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT.contiguous()
    a, b, c = _NEWTON_SCHULZ
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if has_native_bf16(x.device):
        x = x.bfloat16()
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()
