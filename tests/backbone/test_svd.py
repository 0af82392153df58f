import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cauvis_lit.backbone.svd import SoftThreshold, TopK
from tests.backbone.definitions import soft_threshold, top_k

RULES = pytest.mark.parametrize("rule", [TopK(3), SoftThreshold(0.5)], ids=["top_k", "soft"])
SPECTRA = {
    "distinct": [6, 5, 4, 3, 1, 0.5],
    "repeated": [5, 5, 5, 1, 1, 1],
    "zeros": [5, 4, 4, 0, 0, 0],
}


def with_singular_values(values, rows=9):
    u, v = (torch.linalg.qr(torch.randn(n, len(values)).double()).Q for n in (rows, len(values)))
    return (u * torch.tensor(values) @ v.T)[None]


def gradient(rule, scores):
    scores = scores.clone().requires_grad_()
    upstream = torch.randn(scores.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad((rule(scores) * upstream).sum(), scores)[0], upstream


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 45), st.sampled_from([1e-6, 1, 1e6]))
def test_it_agrees_with_the_full_decomposition(tokens, prompts, k, scale):
    torch.manual_seed(0)
    scores = torch.randn(2, tokens, prompts) * torch.tensor([scale, 1])[:, None, None]
    size = scores.abs().amax((1, 2), keepdim=True)
    torch.testing.assert_close(TopK(k)(scores) / size, top_k(scores, k) / size)
    soft = SoftThreshold(k / 45)(scores)
    torch.testing.assert_close(soft / size, soft_threshold(scores, k / 45) / size)


@RULES
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("wide", [False, True])
def test_the_gradient_agrees_with_finite_differences(rule, spectrum, wide):
    scores = with_singular_values(SPECTRA[spectrum])
    assert torch.autograd.gradcheck(rule, (scores.mT if wide else scores).requires_grad_())


@pytest.mark.parametrize("rule", [TopK(1), SoftThreshold(0.5)])
def test_so_it_does_for_the_equal_columns_of_tied_prompts(rule):
    scores = torch.randn(1, 9, 1).double().repeat(1, 1, 6)
    assert torch.autograd.gradcheck(rule, scores.requires_grad_())


def test_soft_thresholding_has_its_gradient_where_all_values_are_exactly_equal():
    assert torch.autograd.gradcheck(
        SoftThreshold(0.5), torch.eye(4).double()[None].requires_grad_()
    )


@pytest.mark.parametrize("scores", [torch.ones(1, 9, 6), torch.zeros(1, 9, 6), torch.eye(6)[None]])
def test_values_that_tie_at_the_cut_are_all_kept(scores):
    torch.testing.assert_close(TopK(3)(scores), scores)
    torch.testing.assert_close(*gradient(TopK(3), scores))


@RULES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "values", [[5, 4, 3, 3, 1, 0], [5, 4, 3 + 1e-6, 3, 1, 0], [1] * 6, [1] + [0] * 5, [0] * 6]
)
def test_the_gradient_is_bounded_where_values_meet_at_the_cut(rule, dtype, values):
    with torch.autocast("cpu"):
        found, upstream = gradient(rule, with_singular_values(values).to(dtype))
    assert found.float().norm() < 2e3 * upstream.norm()


@RULES
def test_a_diverged_image_gives_nan_and_leaves_the_others_alone(rule):
    scores = torch.randn(2, 9, 6)
    scores[0, 0, 0] = torch.inf
    found = rule(scores)
    assert found[0].isnan().any()
    torch.testing.assert_close(found[1:], rule(scores[1:]))


@RULES
def test_the_exported_iteration_agrees_on_hard_spectra(rule):
    hard = [[1e4, 1, 0.9, 0.8, 0.1, 0], [5, 4, 3.0001, 3, 1, 0], [1] + [0] * 5, [0] * 6]
    scores = torch.cat([with_singular_values(values) for values in [*SPECTRA.values(), *hard]])

    class Module(torch.nn.Module):
        def forward(self, scores):
            return rule(scores)

    program = torch.export.export(Module(), (scores,))
    assert "eigh" not in program.graph_module.code
    errors = (program.module()(scores) - rule(scores)).abs().amax((1, 2))
    assert (errors <= 2e-3 * scores.abs().amax((1, 2))).all()  # The export is in float32.
    assert errors[: len(SPECTRA)].max() < 1e-4
