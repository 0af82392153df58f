"""How `fit` stops: at its last step, which is always validated, or early on all ranks together."""

import time
from collections.abc import Callable
from signal import Signals
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer

from cauvis_lit.distributed.collectives import largest_over_ranks
from cauvis_lit.distributed.signals import Watch
from cauvis_lit.errors import Stopped, UserError

OUT_OF_TIME = 124  # The exit status, the same as that of `timeout`.


class ValidateLastStep(Callback):
    """Lightning would skip this validation within an epoch, or with `check_val_every_n_epoch`."""

    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self.total_steps:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1


class Interruptions(Checkpoint):
    """Interrupts training between two steps: to save on a timer, or to save and stop.

    It is a `Checkpoint` callback so that Lightning calls it after the others.

    Args:
        save: Saves the run. All ranks call it together.
        watch: Reports signals, and ends the process at once while nothing is unsaved.
        timer: The time limit of this start of the run.
        save_every_minutes: The longest time between two saves.
    """

    def __init__(
        self, save: Callable[[Trainer], None], watch: Watch, timer: Timer, save_every_minutes: float
    ) -> None:
        self.save, self.watch, self.timer = save, watch, timer
        self._interval, self._next_save = 60 * save_every_minutes, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.timer.on_train_start(trainer, pl_module)
        self._next_save, self.watch.unsaved = time.monotonic() + self._interval, True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        left = self.timer.time_remaining()  # None without a limit.
        late = left is not None and left <= 0 and not trainer.should_stop
        local = self.watch.signal, late, time.monotonic() >= self._next_save
        signal, out_of_time, save_due = largest_over_ranks(local, pl_module.device)
        if signal or out_of_time or save_due:
            self._next_save = time.monotonic() + self._interval
            self.save(trainer)
        where = f"at step {trainer.global_step:,}. The same command resumes from there."
        if signal:
            raise Stopped(f"Stopped by {Signals(signal).name} {where}", 128 + signal)
        if out_of_time:
            raise Stopped(f"Out of time {where}", OUT_OF_TIME)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.watch.unsaved = False  # The run is saved before each validation.

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.watch.unsaved = trainer.state.fn == "fit" and not trainer.sanity_checking

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.watch.unsaved = False


def time_limit(max_time: Any) -> Timer:
    try:
        return Timer(max_time, verbose=False)
    except Exception as error:  # Lightning's own exception, or any of `timedelta`'s.
        raise UserError(f'trainer.max_time: {max_time} is not "DD:HH:MM:SS"') from error
