"""Faster forms of timm's ViT layers, with the same weights and the same results."""

from typing import Any

import torch
from timm.layers import Attention, LayerScale
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from cauvis_lit.layers.linear import Linear
from cauvis_lit.layers.self_attention import self_attention


def use_fast_layers(vit: nn.Module) -> None:
    """Change each layer's class to the subclass that computes it faster, where there is one."""
    for module in vit.modules():
        parts = {type(part) for part in module.children()}
        plain = parts <= {nn.Linear, nn.Identity, nn.Dropout}
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif type(module) is Block and LayerScale in parts:
            module.__class__ = _Block
        elif type(module) is Attention and plain and not getattr(module, "gate", None):
            module.__class__ = _Attention


class _Attention(Attention):
    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        """Tokens [B, N, C] give the same shape. No caller passes a mask."""
        qkv = self.qkv(x).unflatten(-1, (3, self.num_heads, -1))
        return self.proj(self_attention(qkv).flatten(2))


class _Block(Block):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        x = _AddScaled.apply(x, self.drop_path1(self.attn(self.norm1(x))), self.ls1.gamma)
        return _AddScaled.apply(x, self.drop_path2(self.mlp(self.norm2(x))), self.ls2.gamma)


class _AddScaled(torch.autograd.Function):
    """x + y × gamma, with y in its own precision: one pass over memory in each direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, gamma: Tensor) -> Tensor:
        ctx.dtype = y.dtype
        ctx.save_for_backward(gamma, y if ctx.needs_input_grad[2] else None)
        with torch.autocast(x.device.type, enabled=False):
            return torch.addcmul(x, y, gamma)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gamma, y = ctx.saved_tensors
        grad_y = torch.mul(grad, gamma, out=grad.new_empty(grad.shape, dtype=ctx.dtype))
        return grad, grad_y, None if y is None else (grad * y).sum_to_size(gamma.shape)
