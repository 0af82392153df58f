"""Logging the training losses, and ending the run when they are no longer finite."""

import math
import time
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from cauvis_lit.errors import UserError
from cauvis_lit.utils.console import err

_MIN_LOSS_SCALE = 2.0**-10  # An overflow at this scale is not cured by a lower one.


class LossMonitor(Callback):
    """Logs the mean losses every `log_every_n_steps` steps, and at the end of each epoch.

    `self.log` would make every step wait for the GPU. This reads a step's losses during the next
    step, when the matcher has waited anyway. The last step is read before any validation or save.
    """

    state_key = "LossMonitor"  # The key in existing checkpoints.

    def __init__(self) -> None:
        self._names: list[str] = []
        self._unread: tuple[int, torch.Tensor, float] | None = None  # Step, losses, learning rate.
        self._window: list[list[float]] = []  # The steps since the last log entry.
        self._started, self._earlier_seconds = 0.0, 0.0  # The latter is from before a resume.
        self._lr = 0.0
        self._read_lr: float | None = None  # Of the last step that was read.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unread, self._window, self._earlier_seconds = None, [], 0.0
        self._started = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        window = {"names": self._names, "window": list(self._window)}
        return window | {"seconds": self._seconds(), "lr": self._read_lr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._names, self._window, self._read_lr = state["names"], state["window"], state.get("lr")
        self._earlier_seconds = state["seconds"] if self._window else 0.0

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.read_last_step(trainer)
        checkpoint["callbacks"][self.state_key] = self.state_dict()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self._lr = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._read(trainer)
        self._names, values = list(outputs), torch.stack(list(outputs.values()))
        self._unread = trainer.global_step, values.to("cpu", non_blocking=True), self._lr
        if values.is_cpu:
            self._read(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.read_last_step(trainer)
        self._log(trainer, trainer.global_step)

    def read_last_step(self, trainer: Trainer) -> None:
        """Wait for the device, and raise if the last step's losses are not finite."""
        if self._unread:
            torch.accelerator.synchronize()
            self._read(trainer)

    def _seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._started

    def _read(self, trainer: Trainer) -> None:
        if not self._unread:
            return
        (step, values, self._read_lr), self._unread = self._unread, None
        metrics = dict(zip(self._names, values.tolist(), strict=True))
        # The values are the same on all ranks, so all of them skip or stop together.
        overflow, scale = not math.isfinite(metrics["gradient_norm"]), metrics.get("loss_scale", 0)
        if not (overflow and scale > _MIN_LOSS_SCALE):
            _require_finite(metrics, step)
            self._window.append(list(metrics.values()))
            trainer.progress_bar_metrics["loss"] = metrics["loss"]
        elif trainer.is_global_zero:
            err.print(f"step {step} is skipped: float16 overflowed at a loss scale of {scale:g}")
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and step % every == 0:
            self._log(trainer, step)

    def _log(self, trainer: Trainer, step: int) -> None:
        if not self._window:
            return
        metrics = dict(zip(self._names, np.mean(self._window, 0).tolist(), strict=True))
        trainer.callback_metrics.update({name: torch.tensor(x) for name, x in metrics.items()})
        metrics["seconds_per_step"] = self._seconds() / len(self._window)
        metrics["lr"] = self._read_lr or trainer.optimizers[0].param_groups[0]["lr"]
        metrics["epoch"] = trainer.current_epoch
        self._window, self._started, self._earlier_seconds = [], time.perf_counter(), 0.0
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step)
            logger.save()


def _require_finite(metrics: dict[str, float], step: int) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            remedy = ", or --trainer.precision 32-true," if "loss_scale" in metrics else ""
            raise UserError(
                f"step {step}: the {name.replace('_', ' ')} is {value}, not finite. The run has "
                f"stopped, and its checkpoints are unchanged. A lower model.lr{remedy} may help."
            )
