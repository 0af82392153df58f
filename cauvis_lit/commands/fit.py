"""`fit`: train, or go on training, and then score every domain."""

from argparse import Namespace
from contextlib import nullcontext
from typing import Any

from lightning.pytorch.loggers import CSVLogger

from cauvis_lit.commands.validate import report_left_out, score_all
from cauvis_lit.console import err, out
from cauvis_lit.data import DetectionData
from cauvis_lit.errors import UserError, require_positive
from cauvis_lit.evaluation.table import metrics_table
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import as_yaml
from cauvis_lit.training.ending import Ending, total_steps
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
        out.print(as_yaml(settings.as_dict()), end="")
    else:
        fit(settings)


def fit(settings: Settings) -> bool:
    """Bring the run to its end, or to that of its time. Returns whether this is the first rank."""
    run, data = Run.of(settings), settings.data()
    options = _trainer_options(settings, run, data)
    scorer, ending = Scorer(data), Ending(data, options.pop("max_time"))
    saver = Saver(run, settings.as_dict(), scorer)
    bar = ProgressBar(options["enable_progress_bar"])
    trainer = build_trainer(options, [bar, LossMonitor(), scorer, ending, saver])
    devices, first = trainer.num_devices * trainer.num_nodes, trainer.is_global_zero
    data.check_devices(devices)
    data.check_validation_limit(trainer)
    # Unseen domains don't shape the weights: if they change, they are only scored again.
    prints = {name: split.fingerprint() for name, split in data.domains.items()}
    source = next(iter(prints))
    shaping = {"the training split": data.training_split.fingerprint(), source: prints[source]}
    saver.identity = identity(saver.settings, trainer.precision, shaping)

    with run.claimed() if first else nullcontext():
        saver.resumed = last = run.checkpoint_to_resume()
        step, steps = last.global_step if last else 0, total_steps(trainer, data)
        if last and last.training:
            run.refuse_changes(last.training["identity"], saver.identity)
        if step >= steps and (metrics := run.final_metrics(_stamp(step, prints))):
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
                f"{devices} × {trainer.strategy.root_device.type}, {trainer.precision}"
            )
            run.write_config(settings)
            if last:
                run.ensure_best(last)
        del last  # The module and the optimiser have, or will get, their own copies.
        if step < steps:
            trainer.fit(module, data)
            step = trainer.global_step
        if not ending.out_of_time:
            best = Checkpoint.read(run.best if run.best.exists() else run.last)
            best.load_into(module.detector)
            score_all(trainer, module, scorer, best, run.metrics, **_stamp(step, prints))
        elif first:
            out.print(f"Out of time at step {step:,}. The same command goes on from there.")
    return first


def _stamp(step: int, fingerprints: dict[str, str]) -> dict[str, Any]:
    return {"run_steps": step, "fingerprints": fingerprints}


def _trainer_options(settings: Settings, run: Run, data: DetectionData) -> dict[str, Any]:
    options = settings.trainer_arguments()
    options["default_root_dir"] = run.folder
    if options["logger"] in (None, True):
        options["logger"] = CSVLogger(run.folder, name="logs")
    counts = {key: options[key] or 0 for key in ("max_epochs", "check_val_every_n_epoch")}
    require_positive("trainer", **counts)
    for key in ("limit_train_batches", "max_steps"):
        if options[key] == 0:
            raise UserError(f"trainer.{key}: 0 leaves nothing to train")
    if isinstance(share := options["limit_train_batches"], float) and share <= 1:
        # As a count, since a resumed epoch's loader is shorter than a whole one.
        options["limit_train_batches"] = max(1, int(share * data.steps_over_all_images))
    return options
