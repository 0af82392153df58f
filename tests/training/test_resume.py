"""Stopping and resuming within one process."""

import errno
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cauvis_lit.data.sampler import StepPlan
from cauvis_lit.training.callbacks.evaluation import Evaluator
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.log import RunLog
from cauvis_lit.training.module import DetectionModule
from tests.helpers import TINY, read_json, weights
from tests.stops import assert_same_run, read_log

RUN = Path("checkpoints/tiny")
FIT = "fit", "--config", TINY
ONE_STEP = "--trainer.max_time=00:00:00:00"


def saved_step():
    return Checkpoint.read(RUN / "last.ckpt").global_step


@pytest.fixture
def during_step(monkeypatch):
    """Has something happen once, in the first forward pass of a step, counted from 1."""
    forward, due = DetectionModule.forward, {}

    def disturbed(self, *inputs):
        due.pop(self.global_step + 1, lambda: None)()
        return forward(self, *inputs)

    monkeypatch.setattr(DetectionModule, "forward", disturbed)
    return due.__setitem__


class Crash(Exception):
    pass


def crash():
    raise Crash


def test_a_run_that_is_out_of_time_after_every_step_resumes_bit_exactly(trained, data, cli):
    argv = *FIT, ONE_STEP, "--trainer.num_sanity_val_steps=1"
    for step in range(1, 6):
        assert f"Out of time at step {step}" in cli(*argv, status=124).out
    cli(*argv)
    assert_same_run(RUN, trained)


@pytest.mark.parametrize(
    ("number", "step"), [(signal.SIGINT, 2), (signal.SIGTERM, 3), (signal.SIGUSR1, 6)]
)
def test_a_signal_saves_the_step_and_shows_in_the_exit_status(
    number, step, trained, data, cli, during_step
):
    during_step(step, lambda: signal.raise_signal(number))
    assert f"Stopped by {number.name} at step {step}" in cli(*FIT, status=128 + number).out
    assert saved_step() == step
    cli(*FIT)
    assert_same_run(RUN, trained)


def test_a_last_step_within_an_epoch_is_scored_after_a_stop(data, cli, during_step):
    cli(*FIT, "--trainer.max_steps=4", "--trainer.default_root_dir=uninterrupted")
    during_step(4, lambda: signal.raise_signal(signal.SIGTERM))
    cli(*FIT, "--trainer.max_steps=4", status=143)
    cli(*FIT, "--trainer.max_steps=4")
    assert_same_run(RUN, Path("uninterrupted"))


def test_a_resumed_run_does_not_read_every_image_before_it_trains(data, cli, monkeypatch):
    cli(*FIT, "--trainer.max_time=00:00:00:00", status=124)
    hashes, read = Checkpoint.read(RUN / "last.ckpt").images, []
    monkeypatch.setattr("cauvis_lit.data.checks.duplicates._thumbnails", read.append)
    cli(*FIT)
    assert not read
    assert Checkpoint.read(RUN / "last.ckpt").images["trained"].equal(hashes["trained"])


def test_a_crash_loses_only_the_steps_since_the_timer_saved(trained, data, cli, during_step):
    during_step(6, crash)
    cli(*FIT, "--save_every_minutes=0", error="Crash")
    assert saved_step() == 5
    cli(*FIT)
    assert_same_run(RUN, trained)


def test_logs_continue_without_repeats_after_a_crash(data, cli, during_step):
    board = "{class_path: TensorBoardLogger, init_args: {save_dir: board}}"
    argv = *FIT, "--trainer.log_every_n_steps=1", f"--trainer.logger={board}"
    during_step(6, crash)
    cli(*argv, error="Crash")
    with (RUN / "logs/version_0/metrics.csv").open("a") as log:
        log.write("6,12.")
    cli(*argv)
    assert [int(row["step"]) for row in read_log(RUN) if row["loss"]] == [1, 2, 3, 4, 5, 6]
    [folder] = Path("board/lightning_logs").iterdir()
    events = EventAccumulator(str(folder)).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]


def test_a_new_run_keeps_the_logs_of_earlier_ones():
    Path("logs/version_1").mkdir(parents=True)
    Path("logs/version_1/metrics.csv").write_text("step\n3\n")
    log = RunLog(Path(), [])
    log.rewind(3, None)
    assert (log.version, Path("logs/version_1/metrics.csv").read_text()) == (2, "step\n3\n")


def test_the_callbacks_state_keys_are_those_of_existing_checkpoints(module):
    assert (module.ema.state_key, module.loss_monitor.state_key) == ("Averager", "LossMonitor")


def test_a_name_in_the_log_is_no_formula():
    log = RunLog(Path(), [])
    log.log_metrics({"=1+1/map": 0.5}, 3)
    assert log.path.read_text().splitlines() == ["step,'=1+1/map", "3,0.5"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(trained, data, cli, during_step, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        during_step(5, lambda: patch.setattr(os, "fsync", full))
        cli(*FIT, error=".ckpt: cannot write it: No space left on device")
    assert saved_step() == 3
    assert not list(RUN.glob("*partial"))
    cli(*FIT)
    assert_same_run(RUN, trained)


def test_the_ema_is_what_is_saved_and_does_not_affect_training(trained, data, cli, module):
    argv = *FIT, "--model.average_decay=0.15"
    average = module.detector.state_dict()
    for step in range(1, 7):
        cli(*argv, ONE_STEP, status=124 * (step < 6))
        plain = Checkpoint.read(RUN / "last.ckpt").training["callbacks"]["Averager"]
        decay = 0.1 if step == 1 else 0.15
        average |= {name: decay * average[name] + (1 - decay) * plain[name] for name in plain}
    torch.testing.assert_close(weights(RUN / "last.ckpt"), dict(average))
    unaveraged = weights(trained / "last.ckpt")
    assert all(torch.equal(tensor, unaveraged[name]) for name, tensor in plain.items())


def test_the_ema_is_what_is_scored(data, cli, monkeypatch):
    seen = []

    def note(self, trainer, module, *_):
        seen.append(module.detector.neck.norms[0].bias.clone())

    monkeypatch.setattr(Evaluator, "on_validation_batch_start", note)
    cli(*FIT, "--model.average_decay=0.9", "--trainer.max_epochs=1")
    assert all(torch.equal(bias, weights(RUN / "best.ckpt")["neck.norms.0.bias"]) for bias in seen)
    assert len(seen) == 15


def test_early_stopping_counts_across_starts_and_stays_stopped(data, cli):
    early = (
        "{class_path: EarlyStopping, init_args: {monitor: clear/map, patience: 2, min_delta: 1}}"
    )
    argv = *FIT, "--trainer.max_epochs=9", f"--trainer.callbacks+={early}"
    argv += "--trainer.limit_train_batches=1", "--trainer.limit_val_batches=1"
    cli(*argv, "--trainer.default_root_dir=uninterrupted")
    for _ in range(3):
        cli(*argv, ONE_STEP, status=124)
    cli(*argv)
    assert "is finished" in cli(*argv).out
    assert read_json(RUN / "metrics.json")["run_steps"] == 3
    assert_same_run(RUN, Path("uninterrupted"))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("EMAWeightAveraging", "model.average_decay"), ("ModelCheckpoint", "save_every_minutes")],
)
def test_callbacks_that_would_not_resume_are_refused(name, advice, data, cli):
    assert advice in cli(*FIT, f"--trainer.callbacks+={name}", error=name).err


@given(st.integers(1, 60), st.lists(st.sampled_from([1, 2, 3, 6]), min_size=10, max_size=10))
def test_each_image_is_seen_once_however_the_devices_change(images, ranks_by_step):
    seen = Counter()
    for step, ranks in zip(range(-(-images // 6)), ranks_by_step, strict=False):
        for rank in range(ranks):
            share = StepPlan(images, 0, 6, 2, rank, ranks).epoch(1)[step]
            seen.update([] if share.idle else [i for batch in share.batches for i in batch])
    assert seen == Counter(range(images))


def test_a_stale_checkpoint_of_lightnings_own_is_ignored(trained, data, cli):
    RUN.mkdir(parents=True)
    (RUN / "hpc_ckpt_1.ckpt").touch()
    os.environ.update(SLURM_NTASKS="1", SLURM_JOB_NAME="job", SLURM_JOB_ID="7")
    cli(*FIT)
    assert_same_run(RUN, trained)
