"""Folding what is constant after training into the weights, for inference."""

import torch
from torch import Tensor, nn

from cauvis_lit.backbone.cauvis import Cauvis
from cauvis_lit.backbone.interfaces import Adapter
from cauvis_lit.backbone.low_rank import LowRank
from cauvis_lit.backbone.vit import FrozenViT


class ConstantAdapter(Adapter):
    """Scales the patch tokens, and adds the same term [1, N or 1, C] to those of every image."""

    def __init__(self, scale: Tensor, term: Tensor) -> None:
        super().__init__()
        self.scale, self.term = (nn.Parameter(t, requires_grad=False) for t in (scale, term))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.term, x, self.scale)


@torch.no_grad()
def fold(backbone: nn.Module) -> None:
    """Change a float32 backbone in place. Its maps stay the same up to rounding."""
    for path, layer in list(backbone.named_modules()):
        if isinstance(layer, LowRank):
            backbone.set_submodule(path, layer.folded())
    if not (isinstance(backbone, FrozenViT) and type(adapter := backbone.adapter) is Cauvis):
        return
    if adapter.tied and not adapter.reads_tokens:
        term = adapter.bind_branches(backbone.grid)(torch.empty(0)).total  # It reads no tokens.
        backbone.adapter = ConstantAdapter(adapter.delta, term)
