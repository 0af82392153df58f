"""Comparing a device's kernel with the plain form."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from cauvis_lit.layers.sampling.fused import fused_sample
from cauvis_lit.layers.sampling.plain import plain_sample


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that rounding explains."""
    return max(1e-4, torch.finfo(dtype).eps)


def relative_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest ‖result − expected‖ / ‖expected‖ of the pairs. It is NaN if any value is."""
    pairs = [[t.detach().cpu().double() for t in p] for p in zip(results, expected, strict=True)]
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


@torch.inference_mode(False)
@torch.enable_grad()
def error_of_kernel(
    device: torch.device, dtype: torch.dtype, heads: int, dim: int, levels: int, points: int
) -> float:
    """The largest relative error of the result and the gradients, on small seeded inputs."""
    shapes = tuple((5 + level, 11 - level % 8) for level in range(levels))
    random = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))
    samples = 2, 37, heads, levels, points
    values = random(2, sum(h * w for h, w in shapes), heads, dim).sub(0.5).to(dtype)
    grid = 2.6 * random(*samples, 2) - 1.3  # Some lie across an edge, or outside.
    inputs = [t.to(device).requires_grad_() for t in (values, grid, random(samples))]
    upstream = random(*samples[:3], dim).to(device, dtype)
    sizes = torch.tensor([shape[::-1] for shape in shapes], dtype=torch.int32, device=device)
    # On a GPU, `grid_sample` has no deterministic gradient.
    on_host = [t.detach().cpu().requires_grad_() for t in inputs]
    fast, plain = (
        fused_sample(*inputs, sizes),
        plain_sample(on_host[0], on_host[1], on_host[2], shapes),
    )
    return relative_error(
        [fast, *torch.autograd.grad(fast, inputs, upstream)],
        [plain, *torch.autograd.grad(plain, on_host, upstream.cpu())],
    )
