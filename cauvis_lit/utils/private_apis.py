"""The private APIs of torch that we use. Check them before raising its version cap."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["tree_flatten", "tree_unflatten"]

foreach_mul = torch._foreach_mul


def onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`F.linear` and an optional ReLU in oneDNN. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], "")


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    """Copy a weight into the layout that oneDNN prefers for inputs with this many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def relu_backward(grad: Tensor, output: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(grad, output, 0)


def version_counter(tensor: Tensor) -> int:
    """The number of times that the tensor has been changed in place."""
    return tensor._version


def set_recompile_limit(count: int) -> None:
    torch._dynamo.config.recompile_limit = count
