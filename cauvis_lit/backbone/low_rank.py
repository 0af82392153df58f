"""Low-rank updates of frozen linear layers (LoRA; Hu et al., 2022)."""

from torch import Tensor, nn

from cauvis_lit.layers.linear import Linear, linear


class LowRank(nn.Module):
    """Takes a layer's place and its weights' names, and adds a product of two thin matrices."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = frozen.weight, frozen.bias
        self.down = Linear(frozen.in_features, rank, bias=False)
        self.up = Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias) + self.up(self.down(x))

    def folded(self) -> Linear:
        """One frozen layer with the update added to its weight."""
        layer = Linear(self.down.in_features, self.up.out_features, device="meta")
        weight = self.weight.addmm(self.up.weight, self.down.weight)
        layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), self.bias
        return layer


def add_low_rank(blocks: nn.Module, rank: int) -> None:
    for path, layer in list(blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            blocks.set_submodule(path, LowRank(layer, rank))


def low_rank_weights(model: nn.Module) -> list[Tensor]:
    layers = (layer for layer in model.modules() if isinstance(layer, LowRank))
    return [part.weight for layer in layers for part in (layer.down, layer.up)]
