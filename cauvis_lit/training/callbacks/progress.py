"""The progress of a run: a bar on a terminal, and a line now and then in a log file."""

import time
from datetime import timedelta
from typing import Any

from lightning import Callback, LightningModule, Trainer
from rich.progress import BarColumn, Progress, TextColumn

from cauvis_lit.training.module import DetectionModule
from cauvis_lit.utils.console import err

_SECONDS_BETWEEN_LINES = 25


class RunProgress(Callback):
    """Shows the time left in the whole run. Lightning's bars show that of one epoch.

    It reads nothing from the device. Without a bar, it prints a line after the first step.
    """

    def __init__(self, enable_bar: bool | None, total_steps: int = 0) -> None:
        self._has_bar = enable_bar is not False and err.is_terminal
        self._total_steps, self._last_line = total_steps, time.monotonic()
        self._training, self._validation = _Clock(0), _Clock(0)
        status = TextColumn("{task.description}", markup=False)
        options: dict[str, Any] = {"refresh_per_second": 2, "redirect_stdout": False}
        self._bar = Progress(BarColumn(12), status, console=err, transient=True, **options)
        self._task = self._bar.add_task("starting", total=None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training, self._last_line = _Clock(trainer.global_step), -float("inf")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, total = trainer.global_step, self._total_steps
        self._training.tick(step)
        self._show(trainer, self._training_status(trainer), step, total)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation = _Clock(0)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        batches = (
            trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        )
        clock, total = self._validation, int(sum(batches))
        clock.tick(clock.done + 1)
        status = f"validating  batch {clock.done:,}/{total:,}  {clock.time_left(total)} left"
        self._show(trainer, status, clock.done, total)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, DetectionModule)
        if trainer.state.fn != "fit":
            self.on_train_end(trainer, pl_module)
        elif trainer.is_global_zero and not trainer.sanity_checking:
            score = f"validation AP50 {pl_module.evaluator.main_score:.1%}"
            err.print(f"{self._training_status(trainer)}  {score}")

    def on_train_end(self, *_: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    on_exception = on_train_end  # type: ignore[assignment]

    def _training_status(self, trainer: Trainer) -> str:
        clock, total = self._training, self._total_steps
        parts = [f"epoch {trainer.current_epoch + 1}", f"step {trainer.global_step:,}/{total:,}"]
        if (loss := trainer.progress_bar_metrics.get("loss")) is not None:
            parts.append(f"loss {loss:.3f}")
        if clock.seconds_each:
            parts += f"{clock.seconds_each:.2f} s/step", f"{clock.time_left(total)} left"
        return "  ".join(parts)

    def _show(self, trainer: Trainer, status: str, done: int, total: int) -> None:
        if not trainer.is_global_zero:
            return
        if self._has_bar:
            self._bar.update(self._task, description=status, completed=done, total=total)
            self._bar.start()
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            err.print(status)


class _Clock:
    """The mean time of a step. The first step is slow, so it counts only until there is another."""

    def __init__(self, done: int) -> None:
        self.done, self.seconds_each = done, 0.0
        self._origin = done, time.monotonic()

    def tick(self, done: int) -> None:
        is_first, now = not self.seconds_each, time.monotonic()
        self.done, self.seconds_each = done, (now - self._origin[1]) / (done - self._origin[0])
        if is_first:
            self._origin = done, now

    def time_left(self, total: int) -> timedelta:
        return timedelta(seconds=round(self.seconds_each * (total - self.done)))
