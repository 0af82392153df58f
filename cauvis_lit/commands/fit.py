"""`fit`: train, or go on training, and then score every domain."""

import os
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning import Trainer

from cauvis_lit.commands.validate import score_all
from cauvis_lit.data import DetectionData
from cauvis_lit.data.checks.holdout import SeenImages
from cauvis_lit.data.checks.splits import remarks
from cauvis_lit.data.loaders import measure_range
from cauvis_lit.data.mirroring import mirroring_remark
from cauvis_lit.data.sampler import idle_devices
from cauvis_lit.distributed.collectives import from_each_rank
from cauvis_lit.distributed.launch import build_trainer, launch
from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.distributed.signals import watch
from cauvis_lit.errors import UserError, require_positive
from cauvis_lit.training.callbacks.checkpointing import Saver
from cauvis_lit.training.callbacks.ema import Averager
from cauvis_lit.training.callbacks.evaluation import Scorer
from cauvis_lit.training.callbacks.loss_monitor import LossMonitor
from cauvis_lit.training.callbacks.progress import ProgressBar
from cauvis_lit.training.callbacks.stopping import Ending
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import as_yaml
from cauvis_lit.training.loading import new_module, restore_module
from cauvis_lit.training.log import RunLog
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.run import Run, identity
from cauvis_lit.training.seen_images import prepare_split, record_images
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed.graphs import cuda_graphs
from cauvis_lit.training.speed.pass_size import size_training_passes
from cauvis_lit.training.transfer import start_from
from cauvis_lit.utils.console import err, out
from cauvis_lit.visualization.table import metrics_table


def run(arguments: Namespace, overrides: list[str]) -> None:
    settings = Settings(arguments.config or ["custom_small"], overrides)
    if arguments.print_config:
        out.print(as_yaml(settings.as_dict()), end="")
        return
    if not arguments.config:
        settings.name = Path(os.path.normpath(settings.data().opened_root().absolute())).name
    fit(settings)


def fit(settings: Settings) -> bool:
    """Bring the run to its end, or raise `Stopped`. Returns whether this is the first rank."""
    run, data = Run.of(settings), settings.data()
    earlier = _keep_choices(settings, run)
    trainer, saver = _build(settings, run, data)
    launch(trainer)
    watch.resumes = True
    first = trainer.is_global_zero
    # Unseen domains don't shape the weights: if they change, they are only scored again.
    prints = {name: split.fingerprint() for name, split in data.domains.items()}
    source = next(iter(prints))
    shaping = {"the training split": data.training_split.fingerprint(), source: prints[source]}
    saver.identity = identity(saver.settings, trainer.precision, shaping)

    with run.claimed() if first else nullcontext():
        last = _last_checkpoint(run, settings, saver.identity)
        saver.settings["data"]["pixel_range"] = _settle_pixel_range(data, last)
        state = last.training if last and last.training else {}
        step, steps = last.global_step if last else 0, data.total_steps(trainer)
        if state:
            run.refuse_early_end(state["identity"], step, steps, data.steps_per_epoch(trainer))
        trained = _stopped_early(trainer, state) or (step >= steps and not state.get("scoring_due"))
        if trained and (metrics := run.final_metrics(_stamp(step, prints))):
            if first:
                out.print(metrics_table(metrics))
                out.print(f"The run in {run.folder} is finished.")
            return first

        # Hashing every image again would keep a requeued job's cards waiting.
        hashed = last.images if last and not trained else None
        for line in remarks(data, True, earlier, overlaps=not hashed) if first else ():
            err.print(line)
        module = restore_module(last, settings) if last else _first_module(settings, first)
        cache, before = run.folder / "compiled", state.get("compiled")
        speed, device = settings.speed(), trainer.strategy.root_device
        saver.compiled = speed.apply(module.detector, trainer.precision, device, cache, before)
        dtype, graphs = DTYPES[trainer.precision], speed.cuda_graphs and device.type == "cuda"
        chosen = state.get("pass_size")
        saver.pass_size = size_training_passes(module, data, device, dtype, graphs, chosen)
        data.check_validation_limit(trainer)
        if first:
            run.claim_outputs()
            for adapter in module.detector.adapters():
                for line in adapter.remarks():
                    err.print(line)
            err.print(
                f"{'Resuming' if last else 'Starting'} {run.folder} at step {step:,} of {steps:,}: "
                f"{len(data.training_split):,} images, {data.batch_size} a step and up to "
                f"{data.device_batch_size} a pass, {trainer.world_size} × {device.type}, "
                f"{trainer.precision}"
            )
            if remark := idle_devices(data.batch_size, trainer.world_size):
                err.print(remark)
            if remark := mirroring_remark(data.flip_probability, data.classes):
                err.print(remark)
            run.write_config(settings)
            saver.images = hashed or record_images(data, earlier)
            saver.run_log.rewind(step, state.get("log"))
            if last:
                run.ensure_best(last)
        saver.resumed = last
        del last, state  # The module and the optimiser have, or will get, their own copies.
        if not trained:
            count = data.pass_size(trainer)
            with cuda_graphs(module, data, count, device, dtype) if graphs else nullcontext():
                trainer.fit(module, data)
            step = trainer.global_step
        best = Checkpoint.read(run.best if run.best.exists() else run.last)
        best.load_into(module.detector)
        score_all(trainer, module, saver.scorer, best, run.outputs, **_stamp(step, prints))
    return first


def _keep_choices(settings: Settings, run: Run) -> SeenImages:
    """Take a resumed run's precision, pass size and split. Returns what the weights have seen."""
    last = Checkpoint.read(run.last) if run.last.exists() else None
    if last and last.training:
        settings.keep_choices_of(last.training["identity"])
    return prepare_split(settings.data(), last, settings.as_dict()["start_from"])


def _build(settings: Settings, run: Run, data: DetectionData) -> tuple[Trainer, Saver]:
    values, options = settings.as_dict(), _trainer_options(settings, run, data)
    chosen = options["logger"]
    others = (
        chosen if isinstance(chosen, list) else [] if chosen in (None, True, False) else [chosen]
    )
    log = RunLog(run.folder, others)
    options["logger"] = chosen is not False and [log, *others]
    monitor, averager = LossMonitor(), Averager(values["model"]["average_decay"])
    del options["max_steps"]  # `Ending` stops there instead.
    limits = options.pop("max_time"), values["save_every_minutes"]
    scorer, ending = Scorer(data), Ending(data, *limits)
    saver = Saver(run, values, log, monitor, averager, scorer, ending)
    bar = ProgressBar(options["enable_progress_bar"])
    trainer = build_trainer(options, [bar, monitor, averager, scorer, ending, saver])
    return trainer, saver


def _trainer_options(settings: Settings, run: Run, data: DetectionData) -> dict[str, Any]:
    options = settings.trainer_arguments()
    options["default_root_dir"] = run.folder
    counts = {key: options[key] or 0 for key in ("max_epochs", "check_val_every_n_epoch")}
    require_positive("trainer", **counts)
    for key in ("limit_train_batches", "max_steps"):
        if options[key] == 0:
            raise UserError(f"trainer.{key}: 0 leaves nothing to train")
    if isinstance(share := options["limit_train_batches"], float) and share <= 1:
        # As a count, since a resumed epoch's loader is shorter than a whole one.
        options["limit_train_batches"] = max(1, int(share * data.steps_over_all_images))
    return options


def _last_checkpoint(run: Run, settings: Settings, mine: dict[str, Any]) -> Checkpoint | None:
    """What this command goes on from, the same on all ranks. The first has claimed the run."""
    for other in from_each_rank(mine):
        if keys := [key for key in mine if other.get(key) != mine[key]]:
            raise UserError(f"{keys[0]} differs between the ranks; all need the same data and keys")
    last = run.checkpoint_to_resume()
    if len(set(from_each_rank((run.lock.exists(), last and last.global_step)))) > 1:
        raise UserError(f"{run.folder}: not all ranks see this folder; use a shared filesystem")
    if last and last.training:
        run.refuse_changes(before := last.training["identity"], mine)
        if mine.keys() - before.keys():
            # An added domain is free, but a key that is newer than the run must keep its default.
            stood = identity(settings.completed(last), mine["trainer.precision"], {})
            run.refuse_changes(stood | before, mine)
    return last


def _settle_pixel_range(data: DetectionData, last: Checkpoint | None) -> list[float] | None:
    """A new run measures it, unless it is given. A resumed run keeps its own."""
    given = data.pipeline.pixel_range
    chosen = (
        last.settings["data"]["pixel_range"]
        if last
        else given or measure_range(data.training_split)
    )
    data.pipeline.pixel_range = chosen and tuple(chosen)
    if given not in (None, data.pipeline.pixel_range):
        raise UserError(f"data.pixel_range was {chosen} in this run, and is now {list(given)}")
    return chosen and list(chosen)


def _first_module(settings: Settings, speaks: bool) -> DetectionModule:
    module, classes = new_module(settings), settings.data().classes
    if path := settings.as_dict()["start_from"]:
        known = start_from(Path(path).expanduser(), module.detector, classes)
        if speaks:
            err.print(f"{path} gives the weights, and knew {len(known)} of {len(classes)} classes")
    return module


def _stopped_early(trainer: Trainer, state: dict[str, Any]) -> bool:
    """Whether the config's `EarlyStopping` has ended the training."""
    states = [
        state.get("callbacks", {}).get(c.state_key, {}) for c in trainer.early_stopping_callbacks
    ]
    return any(saved.get("stopping_reason") for saved in states)


def _stamp(step: int, fingerprints: dict[str, str]) -> dict[str, Any]:
    return {"run_steps": step, "fingerprints": fingerprints}
