import pytest
import torch
import torch.nn.functional as F

from cauvis_lit.layers.linear import MLP, feed_forward, linear


def assert_same(ours, theirs, inputs, tolerance=1e-4):
    upstream = torch.randn_like(ours)
    for result in ours, theirs:
        assert result.dtype == theirs.dtype
    results = [(r, *torch.autograd.grad(r, inputs, upstream)) for r in (ours, theirs)]
    for mine, other in zip(*results, strict=True):
        assert (mine - other).norm() <= tolerance * other.norm()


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


@pytest.mark.parametrize("bf16", [False, True])
def test_the_feed_forward_that_holds_no_hidden_layer_is_the_mlp(bf16):
    network, x = MLP(64, 2048, 64), torch.randn(2, 2500, 64, requires_grad=True)
    with torch.autocast("cpu", enabled=bf16):
        ours, theirs = feed_forward(x, network), network(x)
    assert_same(ours, theirs, (x, *network.parameters()), 2e-2 if bf16 else 2e-3)
