import copy
from pathlib import Path

import pytest
import torch
from lightning import Fabric

from cauvis_lit.structures import Step, Targets, TrainingBatch
from tests.helpers import TINY, random_targets
from tests.stops import read_log


def take(module, batches):
    module = copy.deepcopy(module)
    model, optimizer = Fabric(accelerator="cpu").setup(module, module.configure_optimizers())
    return module.take_step(Step(batches, 0, steps_per_epoch=1), model, optimizer), optimizer


def test_the_loss_is_divided_once_by_the_boxes_of_the_whole_step(module):
    module.detector.head.denoiser = None  # Its groups depend on what shares a forward pass.
    images, both = torch.randint(256, (2, 3, 48, 48)), random_targets(1, 6)
    each = [
        TrainingBatch(images[[n]], Targets(both.labels[[n]], both.boxes[[n]], [both.counts[n]]), 0)
        for n in (0, 1)
    ]
    together, _ = take(module, [TrainingBatch(images, both, 0)])
    apart, _ = take(module, each)
    torch.testing.assert_close(apart, together, rtol=1e-4, atol=0)


def test_the_adapter_learns_at_a_tenth_and_both_rates_drop(module):
    def rates(optimizer):
        return [group["lr"] for group in optimizer.param_groups]

    assert rates(module.configure_optimizers()) == pytest.approx([1e-3, 1e-4])
    batch = TrainingBatch(torch.randint(256, (1, 3, 48, 48)), random_targets(2), 0)
    assert rates(take(module, [batch])[1]) == pytest.approx([1e-4, 1e-5])


def test_the_rate_warms_up_across_a_resume(data, cli):
    argv = "fit", "-c", TINY, "--model.warmup_steps=4", "--trainer.log_every_n_steps=1"
    argv += ("--model.lr_drop_epochs=[]",)
    cli(*argv, "--trainer.max_epochs=1")
    cli(*argv)
    rates = [float(row["lr"]) for row in read_log(Path("checkpoints/tiny")) if row["lr"]]
    assert rates == pytest.approx([0.25e-3, 0.5e-3, 0.75e-3, 1e-3, 1e-3, 1e-3])
