import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cauvis_lit.layers.linear import Linear, linear
from tests.helpers import assert_same


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("widths", [(96, 300), (300, 96)])
def test_a_large_product_is_torchs(widths, relu):
    x = torch.randn(widths[0], 700, 2).permute(2, 1, 0).requires_grad_()  # Not contiguous.
    weight = torch.randn(widths[::-1], requires_grad=True)
    bias = torch.randn(widths[1], requires_grad=True)
    theirs = F.linear(x, weight, bias)
    theirs = theirs.relu() if relu else theirs
    assert_same(linear(x, weight, bias, relu), theirs, (x, weight, bias), 2e-3 if relu else 1e-5)


def test_a_frozen_layer_does_not_hold_its_input():
    x, held = torch.randn(1000, 256, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t.numel()), lambda t: t):
        linear(x, torch.randn(128, 256))
    assert held == [128 * 256]


def test_inference_follows_a_frozen_weight_that_changes():
    layer, x = Linear(256, 300).requires_grad_(False), torch.randn(400, 256)
    for change in (nn.init.normal_, lambda weight: setattr(weight, "data", -weight)) * 2:
        with torch.inference_mode():
            torch.testing.assert_close(
                layer(x), F.linear(x, *layer.parameters()), atol=1e-3, rtol=0
            )
        change(layer.weight)
