import onnxruntime
import pytest
import torch

from cauvis_lit.backbone import Cauvis
from cauvis_lit.errors import UserError
from cauvis_lit.layers import linear
from tests.backbone.definitions import long_form

GRID = (5, 7)
PAPER = {
    "projections": "qkv",
    "svd": "top_k",
    "svd_k": 3,
    "branch_input": "R+X",
    "activation": "sigmoid",
    "filter": "high_2d",
}
VARIANTS = {
    "code": {},
    "projections": {"projections": "qkv"},
    "top_k": {"svd": "top_k", "svd_k": 3},
    "soft": {"svd": "soft"},
    "branch_input": {"branch_input": "R+X"},
    "activation": {"activation": "sigmoid"},
    "low_2d": {"filter": "low_2d"},
    "no_prompts": {"prompts": 0},
    "no_fourier": {"fourier_branch": False},
    "paper": PAPER,
    "appendix": PAPER | {"svd": "soft", "filter": "amplitude_2d"},
    "paper_no_prompts": PAPER | {"prompts": 0},
    "paper_no_fourier": PAPER | {"fourier_branch": False},
}


def adapter_of(variant, tied=False):
    """With branches as large as the tokens, so that an error in them shows."""
    adapter = Cauvis(32, **{"prompts": 6} | VARIANTS[variant])
    prompts = torch.randn(6, 32)[[0] * 6 if tied else slice(None)]
    half = torch.tensor(0.5)
    adapter.load_state_dict({"prompts": prompts, "alpha": half, "beta": half}, strict=False)
    assert adapter.tied == tied or not len(adapter.prompts)
    return adapter


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_fast_form_equals_forward_and_that_equals_the_definition(variant, tied):
    adapter, x = adapter_of(variant, tied), torch.randn(2, 35, 32, requires_grad=True)
    inputs, upstream = [x, *adapter.parameters()], torch.randn_like(x)
    fast, plain, definition = (
        (y, *torch.autograd.grad(y, inputs, upstream))
        for y in (
            adapter.bind(GRID)(x),
            adapter(x, GRID),
            long_form(adapter, VARIANTS[variant], x, GRID),
        )
    )
    for other in (fast, definition):
        torch.testing.assert_close(other[0], plain[0])
        torch.testing.assert_close(other[1:], plain[1:], atol=3e-5, rtol=1e-5)


def test_forward_takes_a_square_grid_by_default():
    adapter, x = adapter_of("paper"), torch.randn(2, 36, 32)
    torch.testing.assert_close(adapter(x), adapter.bind((6, 6))(x))


def test_the_forward_of_a_subclass_replaces_the_fast_form():
    class Doubled(Cauvis):
        def forward(self, x, grid=None):
            return 2 * super().forward(x, grid)

    adapter, x = Doubled(32, prompts=4), torch.randn(2, 35, 32)
    torch.testing.assert_close(adapter.bind(GRID)(x), 2 * Cauvis.forward(adapter, x, GRID))


@pytest.mark.parametrize("variant", ["code", "projections", "top_k", "activation", "low_2d"])
def test_tied_prompts_give_one_term_for_all_blocks(variant):
    branches = adapter_of(variant, tied=True).bind_branches(GRID)
    assert branches(torch.randn(2, 35, 32)) is branches(torch.randn(2, 35, 32))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_weight_gets_a_finite_gradient_in_bf16(variant, tied):
    adapter, x = adapter_of(variant, tied), torch.randn(2, 35, 32)
    with torch.autocast("cpu"):
        y = adapter.bind(GRID)(x)
    y.square().sum().backward()
    adapter.after_step()
    assert y.dtype == torch.float32
    assert (y - adapter.bind(GRID)(x)).norm() < 0.01 * y.norm()
    assert all(weight.grad.isfinite().all() for weight in adapter.parameters())


def test_bf16_keeps_the_detail_of_tokens_as_small_as_those_of_dinov2():
    adapter, x = adapter_of("paper"), 0.04 * torch.randn(2, 35, 32)
    with torch.autocast("cpu"):
        found = adapter.bind_branches(GRID)(x).filtered
    assert (found - adapter.bind_branches(GRID)(x).filtered).norm() < 0.05 * found.norm()


@pytest.mark.parametrize("variant", ["paper", "appendix"])
def test_it_learns_in_bf16_from_prompts_and_tokens_that_repeat(variant):
    adapter = adapter_of(variant)
    adapter.prompts.data[2:] = adapter.prompts.data[0]
    x = torch.stack([torch.randn(35, 32), torch.randn(32).expand(35, -1), torch.zeros(35, 32)])
    target, optimizer, losses = x.roll(1, -1), torch.optim.Adam(adapter.parameters(), 0.03), []
    for _ in range(40):
        with torch.autocast("cpu"):
            losses.append((adapter.bind(GRID)(x) - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize("variant", ["code", "paper", "appendix"])
def test_onnx_runtime_agrees_at_any_batch_size(variant, monkeypatch):
    monkeypatch.setattr(linear, "_HAS_ONEDNN", False)

    class Bound(torch.nn.Sequential):
        @torch.no_grad()
        def forward(self, x):
            return self[0].bind(GRID)(x)

    model, shapes = Bound(adapter_of(variant)).eval(), ({0: torch.export.Dim("batch")},)
    example = (torch.randn(2, 35, 32),)
    torch.onnx.export(model, example, "a.onnx", dynamo=True, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession("a.onnx")
    for x in (torch.randn(1, 35, 32), torch.randn(3, 35, 32)):
        torch.testing.assert_close(torch.tensor(session.run(None, {"x": x.numpy()})[0]), model(x))


@pytest.mark.parametrize(
    "setting",
    [
        {"prompts": -1},
        {"svd_k": 0},
        {"svd_threshold": 0},
        {"svd_threshold": 2},
        {"filter_cutoff": 2},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(UserError, match=f"model.backbone.adapter.{next(iter(setting))}"):
        Cauvis(32, **setting)


def test_tied_rows_that_rounding_has_parted_are_joined_again():
    adapter = Cauvis(32, prompts=4)
    adapter.prompts.data += 1 + 1e-7 * torch.randn(4, 32)
    adapter.after_step()
    assert len(adapter.prompts.unique(dim=0)) == 1


def test_distinct_rows_stay_apart():
    adapter = Cauvis(32, prompts=4, prompt_std=0.1)
    adapter.after_step()
    assert len(adapter.prompts.unique(dim=0)) == 4
