"""A frozen timm ViT, with a trainable adapter after each of its blocks."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from cauvis_lit.backbone.fast_layers import use_fast_layers
from cauvis_lit.backbone.interfaces import Adapter, Backbone
from cauvis_lit.backbone.low_rank import add_low_rank
from cauvis_lit.backbone.weights import (
    find_weights,
    hash_weights,
    read_weights,
)
from cauvis_lit.errors import UserError, full_message, require_not_negative
from cauvis_lit.sizes import Size, width_and_height

PATCH = 16


class FrozenViT(Backbone):
    """The patch tokens after some blocks, as maps at a stride of 16.

    Args:
        image_size: The input's side, or its width and height, in multiples of 16.
        adapter: The trainable module that follows every block.
        name: The model's name in timm.
        taps: The blocks, counted from 0, whose output becomes a map.
        pretrained: Whether to load pretrained weights. Otherwise they are random.
        weights: A local file with those weights, in place of the Hugging Face hub's.
        low_rank: Above 0, each linear layer of the blocks learns an update of this rank (LoRA).
    """

    def __init__(
        self,
        image_size: Size,
        adapter: Callable[[int], Adapter] | None = None,
        name: str = "vit_large_patch14_dinov2.lvd142m",
        taps: Sequence[int] = (7, 11, 15, 23),
        pretrained: bool = True,
        weights: str | None = None,
        low_rank: int = 0,
    ) -> None:
        super().__init__()
        width, height = width_and_height(image_size)
        if odd := [side for side in (width, height) if side % PATCH]:
            raise UserError(f"data.image_size: {odd[0]} is not a multiple of {PATCH}")
        self.vit = _empty_vit(name, (height, width))
        if not taps or list(taps) != sorted(set(taps) & set(range(len(self.vit.blocks)))):
            raise UserError(
                f"model.backbone.taps: {list(taps)} must be rising block numbers of {name}, "
                f"from 0 to {len(self.vit.blocks) - 1}"
            )
        self.vit.patch_embed.strict_img_size = False  # `_positions` checks the size.
        self.taps = tuple(taps)
        self.channels = [self.vit.embed_dim] * len(taps)
        self.grid = (height // PATCH, width // PATCH)
        self.adapter = adapter(self.vit.embed_dim) if adapter else None
        if pretrained:
            self._load_pretrained(name, find_weights(name, weights))
        else:
            self._randomise()
        self.vit.requires_grad_(False)
        require_not_negative("model.backbone", low_rank=low_rank)
        for block in self.vit.blocks[: taps[-1] + 1] if low_rank else ():
            add_low_rank(block, low_rank)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Images [B, 3, H, W] give one float32 map [B, C, H/16, W/16] for each tap.

        In training they may be crops, which are smaller than `image_size`.
        """
        grid = images.shape[2] // PATCH, images.shape[3] // PATCH
        adapt = self.adapter.bind(grid) if self.adapter else None
        # The tokens stay float32 under autocast: in bf16 the adapter's terms would round away.
        patches = self.vit.patch_embed(images).float()
        assert self.vit.cls_token is not None
        x = torch.cat([self.vit.cls_token.expand(images.shape[0], -1, -1), patches], 1)
        x = x + self._positions(grid)
        maps = []
        for number, block in enumerate(self.vit.blocks[: self.taps[-1] + 1]):
            cls, patches = block(x).split([1, patches.shape[1]], 1)
            if adapt is not None:
                patches = adapt(patches)
            if number in self.taps:
                maps.append(patches.unflatten(1, grid).permute(0, 3, 1, 2))
            x = torch.cat([cls, patches], 1)
        return maps

    def _positions(self, grid: tuple[int, int]) -> Tensor:
        """A crop gets a random window of the embedding, whose spacing is that of whole images."""
        positions = self.vit.pos_embed
        assert positions is not None
        if grid == self.grid:
            return positions
        if not self.training or any(n > whole for n, whole in zip(grid, self.grid, strict=True)):
            raise ValueError(
                f"the images have {grid} patches, and the ViT was built for {self.grid}"
            )
        rows, columns = (
            torch.arange(n, device=positions.device)
            + torch.randint(whole - n + 1, (), device=positions.device)
            for n, whole in zip(grid, self.grid, strict=True)
        )
        window = (rows[:, None] * self.grid[1] + columns).flatten()
        return torch.cat([positions[:, :1], positions[:, 1 + window]], 1)

    def _load_pretrained(self, name: str, path: Path) -> None:
        source = read_weights(path)
        try:
            state = {key: source[key].float() for key in self.vit.state_dict()}
            self.pretrained_hash = hash_weights(state)
            # Plain bicubic, as published. timm's own resampling antialiases and rescales.
            kernel = "patch_embed.proj.weight"
            state[kernel] = F.interpolate(state[kernel], size=PATCH, mode="bicubic")
            state["pos_embed"] = resize_positions(state["pos_embed"], size=self.grid)
            self.vit.load_state_dict(state, assign=True)
        except (KeyError, RuntimeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "its shapes differ"
            raise UserError(f"{path}: not the weights of {name}: {cause}") from error
        self.pretrained_keys = frozenset(f"vit.{key}" for key in state)

    def _randomise(self) -> None:
        self.vit.to_empty(device="cpu")
        for name, parameter in self.vit.named_parameters():
            if parameter.dim() > 1:
                nn.init.uniform_(parameter, -0.035, 0.035)
            else:
                nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)


def resize_positions(
    positions: Tensor, size: tuple[int, int] | None = None, scale_factor: float | None = None
) -> Tensor:
    """Resize a position embedding [1, 1 + n², C] bicubically, leaving the CLS entry as it is."""
    side = math.isqrt(positions.shape[1] - 1)
    square = positions[:, 1:].mT.unflatten(2, (side, side))
    square = F.interpolate(square, size=size, scale_factor=scale_factor, mode="bicubic")
    return torch.cat([positions[:, :1], square.flatten(2).mT], 1)


def _empty_vit(name: str, shape: tuple[int, int]) -> VisionTransformer:
    """The architecture without storage, since initialising weights that a file replaces is slow."""
    if not timm.is_model(name):
        raise UserError(f"model.backbone.name: timm has no model {name}")
    try:
        with torch.device("meta"):
            vit = timm.create_model(
                name,
                img_size=shape,
                patch_size=PATCH,
                dynamic_img_size=False,
                num_classes=0,
                weight_init="skip",
            )
            use_fast_layers(vit)
    except (RuntimeError, TypeError) as error:
        raise UserError(f"model.backbone.name: cannot use {name}: {full_message(error)}") from error
    if not (
        isinstance(vit, VisionTransformer)
        and vit.num_prefix_tokens == 1
        and not vit.no_embed_class
        and isinstance(vit.norm_pre, nn.Identity)
    ):
        raise UserError(f"model.backbone.name: {name} is not a plain ViT with one CLS token")
    return vit
