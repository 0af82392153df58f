"""Watching the loss: logging it, and ending the run when it is no longer finite."""

import math
import time
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from cauvis_lit.errors import UserError
from cauvis_lit.utils.console import err

_LEAST_LOSS_SCALE = 2.0**-10  # What still overflows at this scale is not cured by a lower one.


class LossMonitor(Callback):
    """Logs the means since its last entry, every `log_every_n_steps` and at each epoch's end.

    On a GPU it reads a step's figures during the next one, after the matcher has waited for the
    device anyway. Nothing is scored or saved before the last step has been read.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._unread: tuple[int, torch.Tensor] | None = None
        self._window: list[list[float]] = []
        self._since, self._earlier = 0.0, 0.0  # The window's seconds before this start of the run.

    def state_dict(self) -> dict[str, Any]:
        return {"names": self._names, "window": self._window, "seconds": self._seconds()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._names, self._window = state["names"], state["window"]
        self._earlier = state["seconds"] if self._window else 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not outputs:
            return
        self._read(trainer)
        self._names, values = list(outputs), torch.stack(list(outputs.values()))
        self._unread = trainer.global_step, values.to("cpu", non_blocking=True)
        if values.is_cpu:
            self._read(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._flush(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush(trainer)

    def catch_up(self, trainer: Trainer) -> None:
        if self._unread:
            torch.accelerator.synchronize()
            self._read(trainer)

    def _seconds(self) -> float:
        return self._earlier + time.perf_counter() - self._since

    def _flush(self, trainer: Trainer) -> None:
        self.catch_up(trainer)
        if self._window:
            self._log(trainer, trainer.global_step)

    def _read(self, trainer: Trainer) -> None:
        if not self._unread:
            return
        (step, values), self._unread = self._unread, None
        figures = dict(zip(self._names, values.tolist(), strict=True))
        # The figures are those of all ranks, so all ranks skip or stop together.
        overflow = not math.isfinite(figures["gradient_norm"])
        if overflow and figures.get("loss_scale", 0) > _LEAST_LOSS_SCALE:
            if trainer.is_global_zero:
                scale = figures["loss_scale"]
                err.print(
                    f"step {step} is skipped: float16 overflowed at a loss scale of {scale:g}"
                )
        else:
            _require_finite(figures, step)
            self._window.append(list(figures.values()))
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and step % every == 0 and self._window:
            self._log(trainer, step)

    def _log(self, trainer: Trainer, step: int) -> None:
        figures = dict(zip(self._names, np.mean(self._window, 0).tolist(), strict=True))
        figures["seconds_per_step"] = self._seconds() / len(self._window)
        figures["lr"] = trainer.optimizers[0].param_groups[0]["lr"]
        figures["epoch"] = trainer.current_epoch
        self._window, self._since, self._earlier = [], time.perf_counter(), 0.0
        for logger in trainer.loggers:
            logger.log_metrics(figures, step)
            logger.save()
        if trainer.is_global_zero:
            err.print(
                f"epoch {trainer.current_epoch + 1}  step {step}  loss {figures['loss']:.3f}  "
                f"{figures['seconds_per_step']:.3f} s a step"
            )


def _require_finite(figures: dict[str, float], step: int) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            remedy = ", or --trainer.precision 32-true," if "loss_scale" in figures else ""
            raise UserError(
                f"step {step}: the {name.replace('_', ' ')} is {value}, not finite. The run has "
                f"stopped, and its checkpoints are as they were. A lower model.lr{remedy} may help."
            )
