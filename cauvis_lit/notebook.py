"""`fit` as a call from a notebook or another program, which goes on afterwards."""

import gc
import json
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import fspath
from typing import Any

from lightning.pytorch.utilities.seed import isolate_rng

from cauvis_lit.distributed.launch import build_fabric, lone_fabric
from cauvis_lit.distributed.signals import Interrupted, watch
from cauvis_lit.errors import Stopped, UserError
from cauvis_lit.inference.predictor import Predictor
from cauvis_lit.training.callbacks.stopping import OUT_OF_TIME
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.fit import fit
from cauvis_lit.training.run import Run
from cauvis_lit.training.run_settings import run_settings
from cauvis_lit.utils.console import err

# For several devices, Lightning would start the caller's whole program again.
_ONE_DEVICE = "--trainer.devices=1", "--trainer.num_nodes=1", "--trainer.strategy=auto"
_FITTING = threading.Lock()  # Runs share the global random generators, so threads take turns.


def fit_detector(configs: Sequence[str], overrides: Sequence[str]) -> Predictor:
    message = None
    with _FITTING, isolate_rng(), _without_lightnings_advice():
        try:
            with watch.watching_ctrl_c():
                detector = _fit(configs, overrides)
        except Interrupted:
            message = "The same call resumes from the last save."
        except Stopped as stop:
            message = str(stop).replace("command", "call")
    gc.collect()  # The Trainer's reference cycles hold its workers and its GPU memory.
    if message:  # Raised here, so that the traceback that a notebook keeps does not hold them too.
        raise KeyboardInterrupt(message)
    return detector


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """`{"model": {"lr": 0.1}}` gives `["--model.lr=0.1"]`. None stands for null."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_group = isinstance(value, Mapping)
        flat |= {f"{name}.{key}": value[key] for key in value} if is_group else {name: value}
    overrides = []
    for key, value in flat.items():
        try:
            plain = json.loads(text := json.dumps(value, default=fspath))
        except TypeError as error:
            raise UserError(
                f"{key}: settings are plain values, as in a config, and this is {value!r}"
            ) from error
        overrides.append(f"--{key}={plain if isinstance(plain, str) else text}")
    return overrides


def _fit(configs: Sequence[str], overrides: Sequence[str]) -> Predictor:
    settings = run_settings(configs, [*_ONE_DEVICE, *overrides])
    if build_fabric(settings.trainer_arguments()).strategy.launcher:
        raise UserError("trainer.devices: this call uses one device; `cauvis-lit fit` takes more")
    try:
        fit(settings)
    except Stopped as stop:
        if stop.status != OUT_OF_TIME:
            raise
        err.print(str(stop).replace("command", "call"))
    best = Checkpoint.read(Run.of(settings).best)
    as_in_load = settings.trainer_arguments() | {"precision": None}
    return Predictor(best, settings, lone_fabric(as_in_load))


@contextmanager
def _without_lightnings_advice() -> Iterator[None]:
    """Its advice on workers, logging and `srun` does not apply to how it is used here."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
