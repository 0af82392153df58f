from pathlib import Path

import pytest
from lightning import Fabric

from cauvis_lit.errors import UserError
from cauvis_lit.training.callbacks.evaluation import Evaluator
from cauvis_lit.training.config_files import PACKAGED, read_config
from cauvis_lit.training.schedule import Schedule
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, read_json
from tests.stops import read_log

RUN = Path("checkpoints/tiny")
FOLLOWING = "--model.lr_drop_epochs=null", "--model.lr_drop_fraction=0.7"
FIT = (
    "fit",
    "-c",
    TINY,
    *FOLLOWING,
    "--trainer.log_every_n_steps=1",
    "--trainer.limit_val_batches=1",
)
ONE_STEP = "--trainer.max_time=00:00:00:00"


def rates(schedule, epochs, steps_per_epoch):
    total = epochs * steps_per_epoch
    pairs = (schedule.factors(n + 1, n // steps_per_epoch, total) for n in range(total))
    return [round(drop * warmup, 9) for drop, warmup in pairs]


def logged_rates():
    return [round(float(row["lr"]) * 1e3, 6) for row in read_log(RUN) if row["lr"]]


@pytest.mark.parametrize("steps_per_epoch", [1, 7, 2425])
@pytest.mark.parametrize(
    ("name", "epoch"),
    {"sdgod": 11, "sdgod_paper": 11, "mini": 2, "detr": 200, "dab_detr": 40, "dn_detr": 40}.items(),
)
def test_at_its_own_length_a_config_drops_as_published(name, epoch, steps_per_epoch):
    config = read_config(PACKAGED / f"{name}.yaml")
    schedule = Schedule(0, config["model"]["lr_drop_fraction"], None)
    total, last = config["trainer"]["max_epochs"] * steps_per_epoch, epoch * steps_per_epoch
    assert [schedule.factors(n, 0, total) for n in (1, last, last + 1)] == [
        (1, 1),
        (1, 1),
        (0.1, 1),
    ]


def test_no_config_fixes_the_epoch_of_the_drop():
    assert not [path for path in PACKAGED.glob("*.yaml") if "lr_drop_epochs" in path.read_text()]


@pytest.mark.parametrize(
    ("epochs", "steps_per_epoch", "warming", "dropped"),
    [(1, 1, 0, 0), (1, 2, 0, 1), (3, 6, 1, 3), (12, 6, 7, 12), (30, 6, 17, 30), (30, 100, 49, 500)],
)
def test_the_warm_up_and_the_drop_follow_the_length(epochs, steps_per_epoch, warming, dropped):
    rising = [round(step / (warming + 1), 9) for step in range(1, warming + 1)]
    expected = rising + [1] * (epochs * steps_per_epoch - warming - dropped) + [0.1] * dropped
    assert rates(Schedule(50, 0.833333333, None), epochs, steps_per_epoch) == expected


def test_given_epochs_fix_the_schedule():
    assert rates(Schedule(2, 0.9, [2, 3]), 4, 2) == [0.5, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]
    assert rates(Schedule(0, 0.5, []), 2, 2) == rates(Schedule(0, 1, None), 2, 2) == [1] * 4


def test_the_fraction_is_checked():
    with pytest.raises(UserError, match=r"model\.lr_drop_fraction: 10 is not from 0 to 1"):
        Schedule(0, 10, None)


@pytest.mark.parametrize(("option", "total"), [("max_epochs=5", 15), ("max_steps=4", 4)])
def test_a_step_under_fabric_knows_the_length(option, total, data):
    source = Settings([str(TINY)], [f"--trainer.{option}"]).data()
    assert next(iter(source.epoch_loader(0, Fabric(accelerator="cpu")))).total_steps == total


def test_a_finished_run_is_lengthened_by_epochs_and_by_steps(data, cli):
    cli(*FIT, "--trainer.max_steps=2")
    cli(*FIT)
    cli(*FIT, "--trainer.max_epochs=4", "--trainer.max_steps=10")
    assert logged_rates() == [1, 0.1, 1, 1, 0.1, 0.1, 1, 0.1, 0.1, 0.1]
    assert read_json(RUN / "metrics.json")["run_steps"] == 10


def test_a_shortened_run_has_the_rates_of_a_new_one(data, cli):
    cli(*FIT, "--trainer.max_epochs=30", ONE_STEP, status=124)
    cli(*FIT, "--trainer.max_steps=1", error="has taken 1 steps, and cannot be shortened to 1")
    cli(*FIT, "--model.lr_drop_fraction=1", "--trainer.max_epochs=30", error="fraction was 0.7")
    cli(*FIT)
    assert logged_rates() == [1, 1, 1, 1, 0.1, 0.1]


def test_a_run_that_was_stopped_before_its_last_scoring_is_lengthened(data, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "on_validation_start", lambda *_: 1 / 0)
        cli(*FIT, "--trainer.max_steps=2", error="ZeroDivisionError")
    cli(*FIT)
    rows = [row for row in read_log(RUN) if row["loss"]]
    assert [float(row["epoch"]) for row in rows] == [0, 0, 0, 1, 1, 1]
