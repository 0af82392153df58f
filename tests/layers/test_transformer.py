import pytest
import torch

from cauvis_lit.layers import transformer
from cauvis_lit.layers.linear import MLP, Linear
from tests.helpers import assert_same


def layer_on(device):
    return transformer.EncoderLayer(Linear(64, 64), MLP(64, 2048, 64), 64).to(device)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_large_encoder_layer_in_chunks_is_the_whole(bf16, monkeypatch):
    layer, x = layer_on("cpu"), torch.randn(2, 1300, 64, requires_grad=True)
    with torch.autocast("cpu", enabled=bf16):
        chunked = layer(x)
        monkeypatch.setattr(transformer, "_HIDDEN_VALUES", 2**40)
        whole = layer(x)
    assert_same(chunked, whole, (x, *layer.parameters()), 2e-2 if bf16 else 2e-3)


@pytest.mark.parametrize(("device", "holds"), [("cpu", False), ("meta", True)])
def test_only_a_cpu_computes_the_hidden_layer_again(device, holds):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
        layer_on(device)(torch.randn(1, 3000, 64, device=device))
    assert (max(sizes) == 3000 * 2048) == holds
