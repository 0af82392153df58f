import pytest
import torch
import torch.nn.functional as F

from cauvis_lit.layers.attention import dot_product_attention
from tests.helpers import assert_same


@pytest.mark.parametrize("kind", [None, "bool", "float"])
def test_in_bf16_it_is_pytorchs_attention(kind):
    q, k, v = (torch.randn(2, 3, n, 16).bfloat16().requires_grad_() for n in (20, 33, 33))
    allowed = torch.rand(2, 1, 20, 33) > 0.5
    mask = {None: None, "bool": allowed, "float": allowed.bfloat16().log()}[kind]
    ours, theirs = (
        f(q, k, v, mask) for f in (dot_product_attention, F.scaled_dot_product_attention)
    )
    assert "Flash" not in ours.grad_fn.name()
    assert_same(ours, theirs, (q, k, v), 0.02)
