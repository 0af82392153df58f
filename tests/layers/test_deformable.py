import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cauvis_lit.layers import deformable, gather
from cauvis_lit.layers.deformable import Atlas


def by_grid_sample(values, x, y, weights, shapes, heads):
    batch, queries, _ = x.shape
    x, y, weights = (t.view(batch, queries, heads, len(shapes), -1) for t in (x, y, weights))
    total = 0
    for n, level in enumerate(values.split([h * w for h, w in shapes], 1)):
        h, w = shapes[n]
        grid = torch.stack([(x[..., n, :] + 0.5) / w, (y[..., n, :] + 0.5) / h], -1) * 2 - 1
        image = level.mT.reshape(batch * heads, -1, h, w)
        samples = F.grid_sample(image, grid.transpose(1, 2).flatten(0, 1), align_corners=False)
        samples = samples.unflatten(0, (batch, heads))
        total = total + torch.einsum("bhdqp,bqhp->bqhd", samples, weights[..., n, :])
    return total.flatten(2)


def compare(shapes, batch, heads, queries, device="cpu"):
    torch.manual_seed(0)
    size = batch, queries, heads * len(shapes) * 2
    values = torch.randn(batch, sum(h * w for h, w in shapes), heads * 4)
    # Many points lie across an edge, or far outside.
    inputs = [values, torch.randn(size) * 4 + 2, torch.randn(size) * 4 + 2, torch.rand(size)]
    inputs = [t.to(device).requires_grad_() for t in inputs]
    ours = Atlas(tuple(shapes), heads, 2, torch.device(device)).sample(*inputs)
    theirs = by_grid_sample(*inputs, shapes, heads)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    upstream = torch.randn_like(ours)
    gradients = [torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@given(
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 3),
)
def test_sampling_and_its_gradients_are_those_of_grid_sample(shapes, batch, heads):
    compare(shapes, batch, heads, queries=9)


def test_more_bags_than_one_part_holds():
    compare([(4, 8), (2, 4)], batch=1, heads=2, queries=9000)


def test_the_plain_gather_that_a_gpu_compiles(monkeypatch):
    monkeypatch.setattr(deformable, "bilinear_gather", gather.plain_gather)
    compare([(5, 6), (3, 3)], batch=2, heads=2, queries=20)


@pytest.mark.gpu
def test_on_a_gpu():
    compare([(8, 16), (4, 8)], batch=2, heads=8, queries=200, device="cuda")


@pytest.mark.parametrize("position", [torch.nan, torch.inf, -torch.inf])
def test_a_position_that_is_not_finite_shows_in_the_result(position):
    x, atlas = torch.full((1, 1, 1), position), Atlas(((2, 2),), 1, 1, torch.device("cpu"))
    assert atlas.sample(torch.ones(1, 4, 2), x, x, torch.ones(1, 1, 1)).isnan().all()
