"""Applying a function to a few rows at a time, so that its intermediate results stay small."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def in_chunks(
    function: Callable[[Tensor], Tensor], x: Tensor, rows: int, weights: Sequence[Tensor]
) -> Tensor:
    """`function(x)` on a CPU. It holds only x, and computes each chunk again in the backward pass.

    The function must treat each row of x [..., C] alone, keep its shape and type, draw no random
    numbers, and train no weights but the given ones.
    """
    trained = [weight for weight in weights if weight.requires_grad]
    return _InChunks.apply(function, rows, x.flatten(0, -2), *trained).view_as(x)


class _InChunks(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(
        ctx: Any, function: Callable[[Tensor], Tensor], rows: int, x: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.function, ctx.rows, ctx.weights = function, rows, weights
        ctx.save_for_backward(x)
        output = torch.empty_like(x)
        for part, result in zip(x.split(rows), output.split(rows), strict=True):
            result.copy_(function(part))
        return output

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [x] = ctx.saved_tensors
        grad_x, sums = torch.empty_like(x), [torch.zeros_like(weight) for weight in ctx.weights]
        for part, grad_output, grad_input in zip(
            *(t.split(ctx.rows) for t in (x, grad, grad_x)), strict=True
        ):
            part = part.detach().requires_grad_()
            with torch.enable_grad():
                result = ctx.function(part)
            first, *others = torch.autograd.grad(result, [part, *ctx.weights], grad_output)
            grad_input.copy_(first)
            for total, other in zip(sums, others, strict=True):
                total += other
        return None, None, grad_x, *sums
