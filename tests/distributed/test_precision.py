"""float16, which a CPU runs as a GPU does, only slowly."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback

from cauvis_lit.distributed.launch import lone_fabric
from cauvis_lit.structures import Step, TrainingBatch
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, random_targets
from tests.stops import assert_same_run, read_log

FIT = "fit", "-c", TINY, "--trainer.log_every_n_steps=1", "--data.device_batch_size=4"


class Overflow(Callback):
    def __init__(self, steps: list[int]):
        self.steps = steps

    def on_train_start(self, trainer, module):
        module.detector.head.content.register_hook(
            lambda grad: grad * torch.inf if trainer.global_step + 1 in self.steps else grad
        )


def overflowing(steps):
    return f"--trainer.callbacks+={__name__}.Overflow", f"--trainer.callbacks.steps={steps}"


def take(module, precision, batch):
    fabric = lone_fabric(
        Settings([str(TINY)], [f"--trainer.precision={precision}"]).trainer_arguments()
    )
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    return module.take_step(Step([batch], 0), model, optimizer), optimizer


@pytest.fixture
def batch():
    return TrainingBatch(torch.randint(256, (2, 3, 48, 48)).byte(), random_targets(2, 3), 0)


def test_gradients_are_unscaled_before_they_are_clipped(module, batch):
    exact, _ = take(copy.deepcopy(module), "32", batch)
    half, optimizer = take(module, "16", batch)
    assert half["loss_scale"] > 100
    assert half["gradient_norm"].item() == pytest.approx(exact["gradient_norm"].item(), rel=0.2)
    means = torch.cat([state["exp_avg"].flatten() for state in optimizer.state.values()])
    assert means.norm().item() == pytest.approx(0.1 * module.clip_norm, rel=1e-3)


@pytest.mark.parametrize("muon", [False, True])
def test_an_overflow_changes_no_weight(module, batch, muon):
    module.muon, before = muon, copy.deepcopy(module.state_dict())
    module.detector.head.content.register_hook(lambda grad: grad * torch.inf)
    take(module, "16", batch)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_run_skips_an_overflow_and_resumes_with_its_scale_and_precision(data, cli):
    fit = *FIT, *overflowing([1])
    printed = cli(
        *fit, "--trainer.precision=16-mixed", "--trainer.default_root_dir=uninterrupted"
    ).err
    assert "step 1 is skipped" in printed
    fit += ("--trainer.default_root_dir=run",)
    cli(*fit, "--trainer.precision=16-mixed", "--trainer.max_time=00:00:00:00", status=124)
    assert Checkpoint.read(Path("run/last.ckpt")).training["loss_scaler"]["scale"] == 512
    assert "16-mixed" in cli(*fit).err
    assert_same_run(Path("run"), Path("uninterrupted"))
    assert [row["loss_scale"] for row in read_log(Path("run")) if row["loss"]] == ["512.0"] * 5


def test_an_overflow_that_no_scale_cures_ends_the_run(data, cli, monkeypatch):
    monkeypatch.setattr("cauvis_lit.distributed.precision._FIRST_LOSS_SCALE", 2.0**-9)
    fit = *FIT, *overflowing([1, 2, 3]), "--trainer.precision=16"
    cli(*fit, error="step 2: the gradient norm is inf")
