import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cauvis_lit.backbone.fourier import grid_filter, high_pass, high_pass_product
from tests.backbone.definitions import filter_1d, filter_2d

CPU = torch.device("cpu")


@given(st.integers(1, 1700))
def test_the_real_transform_gives_the_published_filter(count):
    u = torch.randn(count, 3)
    torch.testing.assert_close(high_pass(u), filter_1d(u))
    torch.testing.assert_close(high_pass_product(count, CPU)(u), filter_1d(u))


@pytest.mark.parametrize("kind", ["high_2d", "low_2d", "amplitude_2d"])
@given(st.integers(1, 41), st.integers(1, 41), st.sampled_from([0, 0.2, 0.37, 0.9]))
def test_the_real_matrices_give_the_masked_2d_transform(kind, height, width, cutoff):
    torch.manual_seed(0)
    u, grid = torch.rand(2, height * width, 3), (height, width)
    found = grid_filter(kind, cutoff, grid, CPU)(u)
    torch.testing.assert_close(found, filter_2d(u, kind, cutoff, grid), atol=1e-4, rtol=0)


def test_a_wave_at_the_cutoff_is_low_and_the_next_is_high():
    rows = torch.arange(40.0).repeat_interleave(40)[:, None]
    at, above = (torch.cos(2 * torch.pi * cycles * rows / 40) for cycles in (4, 5))
    found = grid_filter("high_2d", 0.2, (40, 40), CPU)(1 + at + above)
    torch.testing.assert_close(found, above)


def test_autocast_leaves_the_2d_filter_in_float32():
    u, apply = torch.rand(35, 4), grid_filter("high_2d", 0.2, (5, 7), CPU)
    with torch.autocast("cpu"):
        found = apply(u)
    assert torch.equal(found, apply(u))
