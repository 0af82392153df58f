from functools import partial

import pytest
import torch

from cauvis_lit.backbone import Cauvis, FrozenViT
from cauvis_lit.backbone.folding import fold


@pytest.mark.parametrize(
    ("options", "is_constant"),
    [
        ({}, True),
        ({"fourier_branch": False}, True),
        ({"filter": "low_2d"}, True),
        ({"prompt_std": 1.0}, False),
        ({"branch_input": "R+X"}, False),
    ],
)
def test_the_maps_stay_the_same_without_the_folded_weights(options, is_constant):
    adapter = partial(Cauvis, prompts=3, **options)
    backbone = FrozenViT(48, adapter, "test_vit", [0, 2], pretrained=False, low_rank=2)
    for name, weight in backbone.named_parameters():
        if weight.requires_grad and "prompts" not in name:
            weight.data += 0.2 * torch.randn_like(weight)
    images = torch.randn(2, 3, 48, 48)
    expected = backbone(images)
    fold(backbone)
    torch.testing.assert_close(backbone(images), expected, atol=1e-4, rtol=1e-4)
    names = " ".join(backbone.state_dict())
    assert "qkv.up" not in names
    assert ("prompts" not in names) == is_constant
