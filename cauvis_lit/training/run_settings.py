"""The settings of a `fit`: those of its configs or, without any, those of a plan."""

import os
from collections.abc import Sequence
from pathlib import Path

from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import find_config, read_config
from cauvis_lit.training.machine import Machine
from cauvis_lit.training.plan import DEFAULT_CONFIG, QUERIES, Plan, keys_in, make_plan
from cauvis_lit.training.run import Run
from cauvis_lit.training.settings import Settings, flatten


def run_settings(configs: Sequence[str], overrides: Sequence[str]) -> Settings:
    """A planned run is named after the data's folder, and keeps its plan when it resumes."""
    if configs:
        return Settings(configs, overrides)
    unplanned, given = Settings([DEFAULT_CONFIG], overrides), keys_in(overrides)
    if not (root := unplanned.values["data"]["root"]):
        unplanned.data().opened_root()  # It raises the error.
    unplanned.name = Path(os.path.normpath(root)).name
    if last := Run.of(unplanned).read_last():
        plan = Plan.from_record((last.training or {}).get("plan"), last.path)
    else:
        plan = plan_for(unplanned, overrides)
    plan.given = sorted(given)
    settings = Settings([plan.config], [*plan.flags().values(), *overrides])
    settings.name, settings.plan = unplanned.name, plan
    if not last:
        settings.data().share_labels(unplanned.data())
    return settings


def plan_for(unplanned: Settings, overrides: Sequence[str]) -> Plan:
    """The plan of a new run, from the default config with the user's overrides."""
    machine = Machine.detect(unplanned.values["trainer"]["accelerator"])
    plan = make_plan(unplanned.data(), machine, keys_in(overrides), unplanned.values["minutes"])
    if unplanned.initial_checkpoint:
        _keep_model(plan, unplanned.initial_checkpoint)
    return plan


def _keep_model(plan: Plan, initial: Checkpoint) -> None:
    """The weights of `start_from` decide the backbone and the queries."""
    model, reason = flatten(initial.settings["model"]), "as in start_from"
    for config in QUERIES:
        if flatten(read_config(find_config(config))["model"])["backbone.name"] == model.get(
            "backbone.name"
        ):
            plan.config, plan.reasons["config"] = config, reason
    if isinstance(queries := model.get("head.queries"), int):
        plan.set("model.head.queries", queries, reason)
