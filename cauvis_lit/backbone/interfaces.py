"""What a new adapter, backbone or neck has to provide."""

from collections.abc import Callable

from torch import Tensor, nn


class Adapter(nn.Module):
    """Adjusts patch tokens [B, N, C] after every block of a ViT. It is built from C."""

    def bind(self, grid: tuple[int, int]) -> Callable[[Tensor], Tensor]:
        """The function to apply in this forward pass. Work that all blocks share belongs here."""
        return self

    def remarks(self) -> list[str]:
        """What `fit` should say at its start, such as settings that have no effect."""
        return []

    def after_step(self) -> None:
        """Called after each step of the optimiser."""


class Backbone(nn.Module):
    """Turns normalised images [B, 3, H, W] into maps [B, C, h, w]. It is built from a `Size`."""

    channels: list[int]
    """C of each map."""
    pretrained_hash: str | None = None
    """Identifies the pretrained weights, where any were loaded."""
    pretrained_keys: frozenset[str] = frozenset()
    """The entries of the state dict that those weights supply, which checkpoints leave out."""
    takes_padding = False
    """Whether it takes padded batches, whose H and W vary."""


class Neck(nn.Module):
    """Turns a backbone's maps into a head's levels. It is built from the maps' channels."""

    channels: list[int]
    """C of each level."""
