"""Linear layers whose large float32 products run through oneDNN on x86 processors.

PyTorch gives these products to MKL, which reaches half of oneDNN's rate on AMD processors.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability().startswith("AVX")
)
_LEAST_PRODUCT = 2**24  # Below this many multiplications, the call costs more than it saves.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`F.linear`, then a ReLU if asked."""
    if (
        _HAS_ONEDNN
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.numel() * len(weight) >= _LEAST_PRODUCT
    ):
        return _OneDNNLinear.apply(x, weight, bias, relu)
    y = F.linear(x, weight, bias)
    return y.relu() if relu else y


class Linear(nn.Linear):
    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        return linear(input, self.weight, self.bias, relu)


class MLP(nn.ModuleList):
    """Linear layers of the given widths, with a ReLU between each two."""

    def __init__(self, *widths: int) -> None:
        super().__init__(Linear(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        for number, layer in enumerate(self, 1):
            x = layer(x, relu=number < len(self))
        return x

    def init_xavier(self) -> "MLP":
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
        return self


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    if torch.compiler.is_compiling():  # The compiler takes oneDNN's operator for constants only.
        return _opaque_product(x, weight, bias, relu)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], "")


_opaque_product = torch.library.custom_op("cauvis_lit::product", _product, mutates_args=())
_opaque_product.register_fake(lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)))


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        y = _product(x, weight, bias, relu)
        # A frozen layer has no use for its input, which is most of what a ViT would hold.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        if y is not None:
            grad = torch.ops.aten.threshold_backward(grad, y, 0)
        grad_x = _product(grad, weight.T) if ctx.needs_input_grad[0] else None
        grad, grad_weight = grad.flatten(0, -2).contiguous(), None
        if x is not None:
            x = x.flatten(0, -2).contiguous()
            # oneDNN copies its first operand to transpose it: give it the narrower one.
            if x.shape[1] < grad.shape[1]:
                grad_weight = _product(x.T, grad.T).T.contiguous()
            else:
                grad_weight = _product(grad.T, x.T)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None
