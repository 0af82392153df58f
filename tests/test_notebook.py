"""`cauvis_lit.fit`, and the detector that it returns."""

import logging
import multiprocessing
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import cauvis_lit
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.module import DetectionModule
from tests.helpers import TINY, scenes, weights

RUN = Path("checkpoints/tiny")


def host_state():
    logger, generator = logging.getLogger("lightning.pytorch"), torch.get_rng_state().tolist()
    return signal.getsignal(signal.SIGINT), list(warnings.filters), logger.level, generator


def press_ctrl_c(patch, method, times=1):
    before = getattr(DetectionModule, method)

    def interrupted(*arguments):
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return before(*arguments)

    patch.setattr(DetectionModule, method, interrupted)


@pytest.fixture
def _ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_ctrl_c_raises")
def test_after_each_ctrl_c_the_same_call_goes_on_to_the_commands_weights(
    shapes, trained, monkeypatch
):
    state, data = host_state(), {"num_workers": 1}
    for method, times, message, step in (
        ("training_step", 1, "at step 1. The same call resumes", 1),
        ("training_step", 2, "resumes from the last save", 1),
        ("validation_step", 1, "resumes from the last save", 3),
    ):
        with monkeypatch.context() as patch:
            press_ctrl_c(patch, method, times)
            with pytest.raises(KeyboardInterrupt, match=message):
                cauvis_lit.fit(shapes, config=TINY, data=data)
        assert Checkpoint.read(RUN / "last.ckpt").global_step == step
        assert not multiprocessing.active_children()
    detector = cauvis_lit.fit(shapes, config=TINY)
    assert host_state() == state
    torch.testing.assert_close(*(weights(r / "last.ckpt") for r in (RUN, trained)), rtol=0, atol=0)
    expected = cauvis_lit.load(trained / "best.ckpt")(scenes(1), 0)
    assert detector(scenes(1), 0) == expected
    assert cauvis_lit.fit(shapes, config=TINY)(scenes(1), 0) == expected  # It is finished.


def test_another_thread_gets_the_detector_so_far_when_the_time_is_up(shapes):
    settings = {
        "trainer": {"max_time": "00:00:00:00", "default_root_dir": Path("mine")},
        "model": {"head": {"queries": 2}, "nms_iou": None},
        "seed_everything": 1,
    }
    with ThreadPoolExecutor() as pool:
        call = pool.submit(cauvis_lit.fit, shapes, "--model.lr=0.5", config=TINY, **settings)
    detector = call.result()
    assert len(detector(scenes(1)[0], 0)) == 2 * 3
    saved = Checkpoint.read(detector.path)
    assert (saved.path, saved.global_step) == (Path("mine/best.ckpt"), 1)
    assert saved.settings["model"]["lr"] == 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainer": {"devices": 2}}, "uses one device"),
        ({"model": {"optimizer": torch.optim.SGD}}, "model.optimizer: settings are plain values"),
        ({"max_epochs": 1}, "did you mean trainer.max_epochs"),
    ],
)
def test_a_bad_setting_is_named(settings, message, shapes):
    with pytest.raises(UserError, match=message):
        cauvis_lit.fit(shapes, config=TINY, **settings)
    assert not RUN.exists()
