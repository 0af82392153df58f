import copy
from types import SimpleNamespace

import pytest
import torch
from lightning import Fabric

from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed import pass_size
from tests.helpers import TINY

GIB, CUDA = 2**30, torch.device("cuda", 0)
AUTOMATIC = "--data.device_batch_size=null"


@pytest.fixture
def card(monkeypatch):
    """A card on which one image takes 6 GiB. The trial itself runs on the CPU."""
    fake = SimpleNamespace(free=0)
    fakes = {
        "reset_peak_memory_stats": lambda _: None,
        "memory_allocated": lambda _: GIB,
        "max_memory_allocated": lambda _: 7 * GIB,
        "mem_get_info": lambda _: (fake.free * GIB, 0),
    }
    for name, function in fakes.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr("cauvis_lit.training.module.DetectionModule.to", lambda self, _: self)
    return fake


@pytest.mark.parametrize(
    ("free", "more", "size"),
    [
        (78, {}, 8),
        (46, {}, 4),  # Six would fit, but two passes are needed anyway.
        (23, {}, 3),
        (5, {}, 1),
        (78, {"graphs": True}, 4),
        (78, {"before": 2}, 2),
        (23, {"before": 8}, 3),
    ],
)
def test_a_pass_takes_what_fits(card, free, more, size):
    card.free, settings = free, Settings([str(TINY)], [AUTOMATIC, "--data.batch_size=8"])
    module, data = settings.module(), settings.data()
    assert pass_size.size_training_passes(module, data, CUDA, torch.float32, **more) == size
    assert data.device_batch_size == size
    assert all(weight.grad is None for weight in module.parameters())


def test_a_size_that_the_user_gave_stays(card, module):
    card.free, data = 78, Settings([str(TINY)]).data()
    pass_size.size_training_passes(module, data, CUDA, torch.float32)
    assert data.device_batch_size == 1


def test_the_chosen_size_changes_no_result(data, module):
    """Denoising depends on what shares a pass, unless each image gets its own noise and groups."""

    def step(flag, size):
        data = Settings([str(TINY)], [flag, "--model.head.denoiser.pairs=2"]).data()
        data.device_batch_size, fabric, mine = (
            size,
            Fabric(accelerator="cpu"),
            copy.deepcopy(module),
        )
        mine.detector.head.denoiser.pairs = 2  # So that images need different numbers of queries.
        model, optimizer = fabric.setup(mine, mine.configure_optimizers())
        step = next(iter(data.epoch_loader(0, fabric)))
        assert len(step.batches[0].images) == size
        return mine.take_step(step, model, optimizer)

    alone = step("--data.device_batch_size=1", 1)
    for size in (3, 4):
        torch.testing.assert_close(step(AUTOMATIC, size), alone, rtol=1e-4, atol=0)
    assert not step("--data.device_batch_size=4", 4)["denoising_l1"].isclose(alone["denoising_l1"])


def test_a_run_keeps_the_size_that_it_was_given_when_the_config_leaves_it_open(data, cli):
    cli("fit", "-c", TINY, "--data.device_batch_size=2", "--trainer.max_epochs=1")
    assert "up to 2 a pass" in cli("fit", "-c", TINY, AUTOMATIC).err


@pytest.mark.gpu
def test_a_gpu_takes_a_whole_step_at_once(data, cli):
    on_gpu = "--trainer.accelerator=cuda", "--trainer.devices=1"
    assert "up to 4 a pass" in cli("fit", "-c", TINY, AUTOMATIC, *on_gpu).err
    assert "mean_all" in cli("validate", *on_gpu).out
