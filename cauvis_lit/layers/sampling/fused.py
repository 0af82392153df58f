"""The kernels as one differentiable operator."""

import importlib
from typing import Any

import torch
from torch import Tensor

KERNELS = {"cpu": "cauvis_lit.layers.sampling.cpu", "cuda": "cauvis_lit.layers.sampling.cuda"}
"""The module for each type of device. It is imported at its first use, with Numba or Triton."""


def _call(name: str, *tensors: Tensor) -> Any:
    kernel = getattr(importlib.import_module(KERNELS[tensors[0].device.type]), name)
    return kernel(*(tensor.contiguous() for tensor in tensors))


@torch.library.custom_op("cauvis_lit::sample", mutates_args=())
def fused_sample(values: Tensor, grid: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    """`plain_sample`, with each level's width and height as int32 sizes [L, 2]."""
    return _call("forward", values, grid, weights, sizes)


@torch.library.custom_op("cauvis_lit::sample_backward", mutates_args=())
def _backward(
    grad: Tensor, values: Tensor, grid: Tensor, weights: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _call("backward", grad, values, grid, weights, sizes)


fused_sample.register_autograd(
    lambda ctx, grad: (*_backward(grad, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
fused_sample.register_fake(
    lambda values, grid, *_: values.new_empty(*grid.shape[:3], values.shape[-1])
)
_backward.register_fake(lambda _, *inputs: tuple(t.new_empty(t.shape) for t in inputs[:3]))
