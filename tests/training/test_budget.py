from pathlib import Path

import pytest
import yaml

from cauvis_lit.training import budget
from tests.helpers import TINY, read_json
from tests.stops import assert_same_run

FIT, RUN = ("fit", "-c", TINY), Path("checkpoints/tiny")


@pytest.fixture
def slow_machine(monkeypatch):
    """The timed passes really run, but a step counts as 1,000 s and an image as 10 s."""
    real, seconds = budget._mean_seconds, iter([1000, 10] * 3)
    monkeypatch.setattr(budget, "_MAX_TIMED_SECONDS", 0)
    monkeypatch.setattr(budget, "_mean_seconds", lambda *a, **k: real(*a, **k) and next(seconds))


@pytest.mark.usefixtures("slow_machine")
def test_a_run_fits_its_minutes_and_its_config_repeats_it(cli, data):
    cli(*FIT, "--minutes=85", "--trainer.max_time=00:00:00:00", status=124)
    cli(*FIT, "--minutes=85")
    assert read_json(RUN / "metrics.json")["run_steps"] == 4
    config = yaml.safe_load((RUN / "config.yaml").read_text())
    assert (config["minutes"], config["trainer"]["max_steps"]) == (None, 4)

    flags = "--trainer.default_root_dir=again", "--trainer.max_time=null"
    cli("fit", "-c", RUN / "config.yaml", *flags)
    assert_same_run(RUN, Path("again"))  # So the timed steps changed no weight.
    cli(*FIT, "--minutes=127")
    assert read_json(RUN / "metrics.json")["run_steps"] == 6
    cli(*FIT, *flags, "--minutes=5", error="started without it")


@pytest.mark.usefixtures("slow_machine")
def test_a_budget_keeps_the_users_validation_interval(cli, data):
    flags = "--trainer.check_val_every_n_epoch=7", "--trainer.max_time=00:00:00:00"
    cli(*FIT, "--minutes=85", *flags, status=124)
    config = yaml.safe_load((RUN / "config.yaml").read_text())
    assert config["trainer"]["check_val_every_n_epoch"] == 7


@pytest.mark.parametrize("minutes", ["0", "-1", ".inf", ".nan"])
def test_minutes_must_be_a_positive_number(cli, minutes):
    cli(*FIT, f"--minutes={minutes}", error="minutes: ")
