"""`validate`: score a checkpoint on every domain."""

from argparse import Namespace
from pathlib import Path

from lightning import Trainer

from cauvis_lit.data.checks.splits import remarks
from cauvis_lit.distributed.launch import build_trainer, launch
from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.errors import UserError
from cauvis_lit.training.callbacks.evaluation import Scorer
from cauvis_lit.training.callbacks.progress import ProgressBar
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import restore_module, settings_of
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.run import RUNS, Run
from cauvis_lit.training.seen_images import trained_on
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed.pass_size import size_inference_passes
from cauvis_lit.utils.console import err, out
from cauvis_lit.utils.outputs import OutputFolder
from cauvis_lit.visualization.report import write_report
from cauvis_lit.visualization.table import metrics_table


def run(arguments: Namespace, overrides: list[str]) -> None:
    checkpoint = Checkpoint.read(arguments.ckpt_path or _default(arguments.config, overrides))
    settings = settings_of(checkpoint, arguments.config, overrides)
    data, options = settings.data(), settings.trainer_arguments()
    if options["limit_val_batches"] == 0:
        raise UserError("trainer.limit_val_batches: 0 leaves nothing to score")
    scorer = Scorer(data)
    callbacks = [ProgressBar(options["enable_progress_bar"]), scorer]
    trainer = build_trainer(options | {"logger": False}, callbacks)
    launch(trainer)
    module = restore_module(checkpoint, settings)
    settings.speed().apply(module.detector, trainer.precision, trainer.strategy.root_device)
    dtype = DTYPES[trainer.precision]
    size_inference_passes(module.detector, data, trainer.strategy.root_device, dtype)
    data.check_validation_limit(trainer)
    default = checkpoint.path.with_name(f"validate-{checkpoint.path.stem}")
    folder = OutputFolder(arguments.out or default, "validate")
    if trainer.is_global_zero:
        folder.claim(["metrics.json"])
        for line in remarks(data, training=False, trained_on=trained_on(checkpoint, data)):
            err.print(line)
    score_all(trainer, module, scorer, checkpoint, folder)


def score_all(
    trainer: Trainer,
    module: DetectionModule,
    scorer: Scorer,
    checkpoint: Checkpoint,
    folder: OutputFolder,
    **more: object,
) -> None:
    """Score the module, which holds the checkpoint's weights; write the figures and a report."""
    if trainer.limit_val_batches == 0:
        return
    scorer.analysing = True
    trainer.validate(module, scorer.data, verbose=False)
    if trainer.is_global_zero:
        scored = {"checkpoint": checkpoint.path.name, "checkpoint_step": checkpoint.global_step}
        out.print(metrics_table(scorer.metrics))
        metrics = scorer.metrics | scored | more
        run, splits = checkpoint.path.parent, scorer.data.domains
        folder.claim(["metrics.json"])  # Again, as a run may have taken days.
        try:
            report = write_report(folder, run, metrics, scorer.analyses, splits)
        finally:
            folder.write_json("metrics.json", metrics)  # Last, since it marks a run as finished.
        out.print(f"The figures of {checkpoint.path} are in {folder.path / 'metrics.json'}.")
        out.print(f"Curves, a threshold and the worst images are in {report}.")


def _default(configs: list[str], overrides: list[str]) -> Path:
    """`best.ckpt` of the config's run, or of the only run."""
    if configs:
        return Run.of(Settings(configs, overrides)).best
    found = sorted(RUNS.glob("*/best.ckpt"))
    if len(found) == 1:
        return found[0]
    listing = "".join(f"\n  {path}" for path in found)
    raise UserError(f"{RUNS} holds {len(found) or 'no'} runs; name one with --ckpt_path{listing}")
