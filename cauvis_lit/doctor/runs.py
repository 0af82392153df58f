"""Tiny runs through the real commands."""

import csv
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from cauvis_lit.cli import main
from cauvis_lit.data.synthetic import write_shapes
from cauvis_lit.doctor.comparisons import TINY
from cauvis_lit.doctor.isolation import Result, Skipped
from cauvis_lit.errors import UserError
from cauvis_lit.layers.sampling.check import relative_error
from cauvis_lit.training.callbacks.stopping import OUT_OF_TIME
from cauvis_lit.training.checkpoint import Checkpoint

_IMAGES = _STEPS = 16  # Four epochs at four images a step.
_EXIT_SECONDS = 30  # From a rank's failure until all have ended.


def train_and_resume(flags: Sequence[str], ranks: int) -> Result:
    """Train, stop, resume and validate, and compare with an uninterrupted run."""
    write_shapes(Path("data"), training=_IMAGES, held_out=4)
    _fit([*flags, "--trainer.default_root_dir=uninterrupted"], ranks)
    flags = [*flags, "--trainer.default_root_dir=resumed"]
    _fit([*flags, "--trainer.max_time=00:00:00:00"], ranks, OUT_OF_TIME)
    _fit(flags, ranks)

    resumed, uninterrupted = _losses(Path("resumed")), _losses(Path("uninterrupted"))
    metrics = json.loads(Path("resumed/metrics.json").read_bytes())
    if metrics["run_steps"] != _STEPS or metrics["domains"]["clear"]["ap50"] is None:
        raise UserError("the resumed run was not trained to its end and scored")
    first, last = statistics.mean(resumed[:4]), statistics.mean(resumed[-4:])
    if not last < first:
        raise UserError(f"the loss did not fall: from {first:.2f} to {last:.2f}")
    weights = [_weights(Path(run, "last.ckpt")) for run in ("resumed", "uninterrupted")]
    error = relative_error(weights[:1], weights[1:])
    # Some GPU kernels add in no fixed order, so two runs drift apart even without a stop.
    exact = "--trainer.accelerator=cpu" in flags
    if error > (0 if exact else 0.15) or abs(resumed[1] / uninterrupted[1] - 1) > 0.05:
        raise UserError(
            f"the resumed run differs from an uninterrupted one, by {error:.1e} in weights"
        )
    detail = f"loss {first:.1f} to {last:.1f}; the resumed weights differ by {error:.1e}"
    return {"error": error, "detail": detail}


def distributed(flags: Sequence[str], ranks: int) -> Result:
    _require_several(ranks)
    return train_and_resume(flags, ranks)


def rank_failure(flags: Sequence[str], ranks: int) -> Result:
    """One rank raises an error while the others wait for it. All must end."""
    _require_several(ranks)
    write_shapes(Path("data"), training=_IMAGES, held_out=4)
    _fit([*flags, f"--trainer.callbacks+={__name__}.{FailingRank.__name__}"], ranks, status=1)
    if not Path("failed").exists():
        raise UserError("the run failed before the rank that was meant to")
    if (seconds := time.time() - float(Path("failed").read_text())) > _EXIT_SECONDS:
        raise UserError(f"the ranks took {seconds:.0f} s to end after one had failed")
    return {"detail": f"all ranks ended {seconds:.1f} s after one failed"}


class FailingRank(Callback):
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_rank == 1 and trainer.global_step == 1:
            Path("failed").write_text(str(time.time()))
            raise RuntimeError("this rank was made to fail")


def _require_several(ranks: int) -> None:
    if ranks < 2:
        raise Skipped("it needs several devices")


def _fit(flags: list[str], ranks: int, status: int = 0) -> None:
    argv = ["fit", "--config", str(TINY), *flags, "--debug"]
    # Lightning starts the other ranks by repeating the command line of the first.
    found = (
        subprocess.call([sys.executable, "-m", "cauvis_lit", *argv]) if ranks > 1 else main(argv)
    )
    if found != status:
        raise UserError(f"`fit` ended with status {found}, not {status}")


def _losses(run: Path) -> list[float]:
    with next(run.glob("logs/*/metrics.csv")).open(newline="") as file:
        return [float(row["loss"]) for row in csv.DictReader(file) if row["loss"]]


def _weights(path: Path) -> torch.Tensor:
    state = Checkpoint.read(path).state_dict
    return torch.cat([t.flatten() for name, t in state.items() if name.startswith("head.")])
