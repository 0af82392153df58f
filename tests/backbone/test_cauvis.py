import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cauvis_lit.backbone.cauvis import Cauvis, high_pass


def as_defined(u):
    count = u.shape[-2]
    n = 1 << (count - 1).bit_length()
    w = int(0.2 * n) // 2
    mask = torch.zeros(n, 1)
    mask[n // 2 - w : n // 2 + w] = 1
    return torch.fft.ifft(mask * torch.fft.fft(u, n, dim=-2), dim=-2).real[..., :count, :]


@given(st.integers(1, 1700))
def test_the_real_transform_gives_the_published_filter(count):
    u = torch.randn(count, 3)
    torch.testing.assert_close(high_pass(u), as_defined(u))


@pytest.mark.parametrize("tied", [True, False])
def test_the_shortcuts_give_the_long_form_and_its_gradients(tied):
    adapter = Cauvis(32, prompts=6)
    prompts = torch.randn(1 if tied else 6, 32).expand(6, -1)
    adapter.load_state_dict({"prompts": prompts, "beta": torch.tensor(0.5)}, strict=False)
    assert adapter.tied == tied
    x = torch.randn(2, 35, 32, requires_grad=True)

    r = adapter.out((x @ adapter.prompts.T / 32**0.5).softmax(-1) @ adapter.value(adapter.prompts))
    m, u = F.silu(adapter.main(r)), F.silu(adapter.up(adapter.down(r)))
    long = adapter.delta * x + adapter.alpha * m + adapter.beta * (as_defined(u) + u)
    short = adapter.bind((5, 7))(x)

    torch.testing.assert_close(short, long)
    inputs, upstream = [x, *adapter.parameters()], torch.randn_like(x)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (short, long)))


def test_tied_rows_that_rounding_has_parted_are_joined_again():
    adapter = Cauvis(32, prompts=4)
    adapter.prompts.data += 1 + 1e-7 * torch.randn(4, 32)
    adapter.after_step()
    assert len(adapter.prompts.unique(dim=0)) == 1


def test_distinct_rows_stay_apart():
    adapter = Cauvis(32, prompts=4, prompt_std=0.1)
    adapter.after_step()
    assert len(adapter.prompts.unique(dim=0)) == 4
