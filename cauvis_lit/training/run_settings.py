"""The settings of a `fit`: those of its configs or, without any, those of a plan."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cauvis_lit.training.config_files import find_config, flatten, read_config
from cauvis_lit.training.machine import Machine
from cauvis_lit.training.plan import DEFAULT_CONFIG, QUERIES, QUICK_CONFIG, Plan
from cauvis_lit.training.planner import make_plan
from cauvis_lit.training.run import Run
from cauvis_lit.training.settings import Settings


def run_settings(configs: Sequence[str], overrides: Sequence[str]) -> Settings:
    """A planned run is named after the data's folder, and keeps its plan when it resumes."""
    if configs:
        return Settings(configs, overrides)
    unplanned = Settings([DEFAULT_CONFIG], overrides)
    if not (root := unplanned.values["data"]["root"]):
        unplanned.data().opened_root()  # It raises the error.
    unplanned.name = Path(os.path.normpath(root)).name
    if last := Run.of(unplanned).read_last():
        plan = Plan.from_record((last.training or {}).get("plan"), last.path)
    else:
        plan = plan_for(unplanned)
    plan.given = sorted(unplanned.given)
    settings = Settings([plan.config], [*plan.flags().values(), *overrides])
    settings.name, settings.plan = unplanned.name, plan
    if not last:
        settings.data().share_labels(unplanned.data())
    return settings


def plan_for(unplanned: Settings) -> Plan:
    """The plan of a new run, from the default config with the user's overrides."""
    trainer = unplanned.values["trainer"]
    machine = Machine.detect(trainer["accelerator"])
    if not str(trainer["precision"] or "bf16").startswith("bf16"):
        machine = machine.in_float32()
    initial = unplanned.initial_checkpoint
    model = flatten(initial.settings["model"]) if initial else {}
    given, minutes = unplanned.given, unplanned.values["minutes"]
    steps = max(0, trainer["max_steps"])
    plan = make_plan(unplanned.data(), machine, given, minutes, _config_for(model), steps)
    if isinstance(queries := model.get("head.queries"), int) and plan.config != QUICK_CONFIG:
        plan.set("model.head.queries", queries, "as in start_from")  # Each has its own weights.
    return plan


def _config_for(model: dict[str, Any]) -> str | None:
    """The config with the head of these flat settings, and if possible with their backbone."""
    models = {name: flatten(read_config(find_config(name))["model"]) for name in QUERIES}
    names = [n for n in models if models[n]["head.class_path"] == model.get("head.class_path")]
    backbone = model.get("backbone.name")
    return max(names, key=lambda name: models[name]["backbone.name"] == backbone, default=None)
