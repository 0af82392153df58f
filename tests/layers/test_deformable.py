"""The kernels against the plain form. Triton's runs in its interpreter; see tests/devices.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cauvis_lit.layers import deformable
from cauvis_lit.layers.deformable import DeformableAttention, Levels
from cauvis_lit.layers.sampling import fused
from cauvis_lit.layers.sampling.check import error_of_kernel, relative_error, tolerance
from cauvis_lit.layers.sampling.plain import plain_sample
from tests.helpers import TINY
from tests.stops import read_log

CPU = torch.device("cpu")
SHAPES = st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=3)


@pytest.fixture
def triton(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setitem(fused.KERNELS, "cpu", fused.KERNELS["cuda"])


@pytest.fixture(params=["numba", "triton"])
def kernel(request):
    if request.param == "triton":
        request.getfixturevalue("triton")


def results(sample, inputs, levels):
    output = sample(*inputs, levels)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad(output, inputs, upstream.to(output))]


def case(shapes, batch, queries, heads, dim, points, device=CPU):
    """Many points lie across an edge, or far outside. The values are not contiguous."""
    torch.manual_seed(0)
    size = batch, queries, heads, len(shapes), points
    values = torch.randn(batch, heads, sum(h * w for h, w in shapes), dim).transpose(1, 2)
    grid = torch.randn(*size, 2)
    grid[:, 1::3, :, :, 0] *= 1e10
    inputs = [t.to(device).requires_grad_() for t in (values, grid, torch.rand(size))]
    return inputs, Levels.of(tuple(shapes), points, device)


def compare(inputs, levels):
    ours = results(fused.fused_sample, inputs, levels.sizes)
    theirs = results(
        plain_sample, [t.detach().cpu().requires_grad_() for t in inputs], levels.shapes
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, check_device=False)


@given(SHAPES, st.integers(1, 3), st.integers(1, 3), st.sampled_from([5, 32]), st.integers(1, 3))
def test_the_numba_kernel_is_the_plain_form(shapes, batch, heads, dim, points):
    compare(*case(shapes, batch, 41, heads, dim, points))


def test_the_triton_kernel_is_the_plain_form(triton):
    @settings(max_examples=8)
    @given(SHAPES, st.integers(1, 2), st.integers(1, 3), st.integers(1, 40), st.integers(1, 2))
    def check(shapes, batch, heads, dim, points):
        compare(*case(shapes, batch, 9, heads, dim, points))

    check()


def test_samples_on_cell_centres_get_the_same_side_of_the_gradient():
    """That is where they start, and rounding picks the side."""
    inputs, levels = case([(40, 40), (20, 20)], 1, 40, 1, 5, 1)
    inputs[1].data[:] = 2 * ((torch.arange(40) + 0.5) / 40).view(-1, 1, 1, 1, 1) - 1
    compare(inputs, levels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_values_are_summed_in_float32(kernel, dtype):
    assert error_of_kernel(CPU, dtype, 1, 5, 1, 2) < tolerance(dtype)
    values, sizes = torch.ones(1, 1, 1, 5, dtype=dtype), torch.ones(1, 2, dtype=torch.int32)
    weights = torch.tensor([1024, 0.25, -1024]).view(1, 1, 1, 1, 3)
    output = fused.fused_sample(values, torch.zeros(1, 1, 1, 1, 3, 2), weights, sizes)
    assert (output.dtype, output.unique().tolist()) == (dtype, [0.25])


def test_a_deterministic_run_adds_gradients_in_any_order_to_the_same_bits(triton):
    (values, grid, weights), levels = case([(2, 2)], 1, 200, 1, 5, 1)
    upstream, order = torch.randn(1, 200, 1, 5), torch.randperm(200)

    def gradient(order):
        output = fused.fused_sample(values, grid[:, order], weights[:, order], levels.sizes)
        return torch.autograd.grad(output, values, upstream[:, order])

    in_floats = gradient(order)
    assert not torch.equal(*in_floats, *gradient(order.flip(0)))
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(*gradient(order), *gradient(order.flip(0)))
        assert relative_error(gradient(order), in_floats) < 1e-6
    finally:
        torch.use_deterministic_algorithms(False)


def test_any_number_of_threads_gives_the_same_bits(monkeypatch):
    inputs, levels = case([(4, 8), (2, 4)], 2, 500, 3, 32, 2)
    one = results(fused.fused_sample, inputs, levels.sizes)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert relative_error(results(fused.fused_sample, inputs, levels.sizes), one) == 0


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("position", [torch.nan, torch.inf, -torch.inf])
def test_a_position_that_is_not_finite_shows_in_the_result(kernel, position):
    (values, grid, weights), levels = case([(2, 2)], 1, 1, 1, 5, 1)
    assert fused.fused_sample(values, grid * position, weights, levels.sizes).isnan().all()


def test_the_operator_tells_the_compiler_the_truth():
    inputs, levels = case([(2, 3)], 2, 4, 2, 5, 1)
    assert set(torch.library.opcheck(fused.fused_sample, (*inputs, levels.sizes)).values()) == {
        "SUCCESS"
    }


def test_a_fit_through_the_triton_kernel_follows_the_plain_one(triton, data, cli, monkeypatch):
    monkeypatch.setattr(deformable, "_LEAST_FOR_NUMBA", 0)
    calls, call, losses = [], fused._call, {}
    monkeypatch.setattr(fused, "_call", lambda name, *args: calls.append(name) or call(name, *args))
    fit = "fit", "-c", TINY, "--trainer.limit_val_batches=0", "--trainer.log_every_n_steps=1"
    fit += "--data.batch_size=1", "--trainer.max_steps=4", "--model.head.points=1"
    for run in ("false", "true"):
        assert not calls
        cli(*fit, f"--speed.kernels={run}", f"--trainer.default_root_dir={run}")
        losses[run] = [float(row["loss"]) for row in read_log(Path(run))]
    assert calls.count("backward") == 4 * 3
    assert losses["true"] == pytest.approx(losses["false"], rel=1e-4)


def test_the_triton_kernel_compiles_for_three_generations_without_spills(triton):
    script = Path(__file__).with_name("compile_for_gpus.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["architecture"] for kernel in kernels} == {75, 80, 90}
    assert all(kernel["spilled_bytes"] == 0 and kernel["registers"] <= 128 for kernel in kernels)


def test_only_a_cpu_computes_the_values_again(monkeypatch):
    monkeypatch.setattr(deformable, "_MOST_HELD", 0)
    monkeypatch.setitem(fused.KERNELS, "meta", "")
    for device, times in (("cpu", 2), ("meta", 1)):
        layer, calls = DeformableAttention(8, 2, 1, 1).to(device), []
        layer.value.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        x, levels = torch.rand(1, 4, 8, device=device), Levels.of(((2, 2),), 1, device)
        layer(x, x, x[..., :2], x, levels).sum().backward()
        assert len(calls) == times


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dim", "points"), [(8, 32, 4), (3, 5, 1), (1, 200, 3)])
def test_on_a_gpu(heads, dim, points):
    compare(*case([(8, 16), (3, 5)], 2, 201, heads, dim, points, torch.device("cuda")))
