"""`fit`: train, or go on training, and then score every domain."""

import math
from argparse import Namespace
from contextlib import nullcontext
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger

from cauvis_lit.commands.validate import report_left_out, score_all
from cauvis_lit.console import err, out
from cauvis_lit.data import DetectionData
from cauvis_lit.errors import UserError, require_positive
from cauvis_lit.evaluation.table import metrics_table
from cauvis_lit.files import replacing
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.hardware import build_trainer
from cauvis_lit.training.loading import restore_module
from cauvis_lit.training.monitor import LossMonitor
from cauvis_lit.training.progress import ProgressBar
from cauvis_lit.training.run import Run, identity
from cauvis_lit.training.saving import Saver
from cauvis_lit.training.scoring import Scorer
from cauvis_lit.training.settings import Settings


def run(arguments: Namespace, overrides: list[str]) -> None:
    settings = Settings(arguments.config, overrides)
    if arguments.print_config:
        out.print(settings.as_yaml(), end="")
    else:
        fit(settings)


def fit(settings: Settings) -> bool:
    """Bring the run to its end. Returns whether this process is the first rank."""
    run, data, values = Run.of(settings), settings.data(), settings.as_dict()
    scorer = Scorer(data)
    saver = Saver(run, values, scorer)
    options = _trainer_options(settings, run, data)
    callbacks = [ProgressBar(options["enable_progress_bar"]), LossMonitor(), scorer, saver]
    trainer = build_trainer(options, callbacks)
    data.check_devices(trainer.num_devices * trainer.num_nodes)
    source, split = next(iter(data.domains.items()))
    prints = {"the training split": data.training_split.fingerprint(), source: split.fingerprint()}
    saver.identity = identity(values, trainer.precision, prints)
    first = trainer.is_global_zero

    with run.claimed() if first else nullcontext():
        saver.resumed = last = run.checkpoint_to_resume()
        step, steps = last.global_step if last else 0, _total_steps(trainer, data)
        if last and last.training:
            run.refuse_changes(last.training["identity"], saver.identity)
        if step >= steps and (metrics := run.final_metrics(step)):
            if first:
                out.print(metrics_table(metrics))
                out.print(f"The run in {run.folder} is finished.")
            return first

        module = restore_module(last, settings) if last else settings.module()
        before = last.training["compiled"] if last and last.training else None
        cache = run.folder / "compiled"
        saver.compiled = settings.speed().apply(module.detector, trainer.precision, cache, before)
        if first:
            report_left_out({"training": data.training_split, **data.domains})
            err.print(
                f"{'Resuming' if last else 'Starting'} {run.folder} at step {step:,} of {steps:,}: "
                f"{len(data.training_split):,} images, {data.batch_size} a step, "
                f"{trainer.num_devices * trainer.num_nodes} × {trainer.strategy.root_device.type}, "
                f"{trainer.precision}"
            )
            with replacing(run.config) as file:
                file.write(settings.as_yaml().encode())
        del last  # The module and the optimiser have, or will get, their own copies.
        if step < steps:
            trainer.fit(module, data)
            step = trainer.global_step
        if step < steps and options["max_time"]:
            if first:
                out.print(f"Out of time at step {step:,}. The same command goes on from there.")
            return first
        best = Checkpoint.read(run.best if run.best.exists() else run.last)
        best.load_into(module.detector)
        score_all(trainer, module, scorer, best, run.metrics, run_steps=step)
    return first


def _trainer_options(settings: Settings, run: Run, data: DetectionData) -> dict[str, Any]:
    options = settings.trainer_arguments()
    options["default_root_dir"] = run.folder
    if options["logger"] in (None, True):
        options["logger"] = CSVLogger(run.folder, name="logs")
    require_positive("trainer", max_epochs=options["max_epochs"] or 0)
    for key in ("limit_train_batches", "max_steps"):
        if options[key] == 0:
            raise UserError(f"trainer.{key}: 0 leaves nothing to train")
    if isinstance(share := options["limit_train_batches"], float) and share <= 1:
        # As a count, since a resumed epoch's loader is shorter than a whole one.
        steps = math.ceil(len(data.training_split) / data.batch_size)
        options["limit_train_batches"] = max(1, int(share * steps))
    return options


def _total_steps(trainer: Trainer, data: DetectionData) -> int:
    steps = (trainer.max_epochs or 0) * data.steps_per_epoch(trainer)
    return steps if trainer.max_steps < 0 else min(steps, trainer.max_steps)
