"""How training ends: at its last step, which is always scored, or early, on all ranks together."""

import time
from signal import Signals
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, Timer

from cauvis_lit.data import DetectionData
from cauvis_lit.distributed.collectives import largest_over_ranks
from cauvis_lit.distributed.signals import watch
from cauvis_lit.errors import Stopped, UserError, require_not_negative

OUT_OF_TIME = 124  # The exit status, as of `timeout`.


class Ending(Callback):
    """Decides after each step whether to save or stop. Stopping changes none of a run's results.

    It replaces the Trainer's `max_steps`, which would not score a resumed run's last step.

    Args:
        data: Gives the length of the run.
        max_time: For one start of the run.
        save_every_minutes: The longest time between two saves.
    """

    def __init__(self, data: DetectionData, max_time: Any, save_every_minutes: float) -> None:
        self.data = data
        self.stop: Stopped | None = None  # For the `Saver` to raise, once it has saved.
        require_not_negative("", save_every_minutes=save_every_minutes)
        self.save_due, self._interval, self._next_save = False, 60 * save_every_minutes, 0.0
        try:
            self._timer = Timer(max_time, verbose=False)
        except Exception as error:  # Lightning's own type, or any of `timedelta`'s.
            raise UserError(f'trainer.max_time: {max_time} is not "DD:HH:MM:SS"') from error

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._timer.on_train_start(trainer, pl_module)
        self._next_save = time.monotonic() + self._interval

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, left = trainer.global_step, self._timer.time_remaining()  # None without a limit.
        late = left is not None and left <= 0 and not self.data.scoring_due
        if step == self.data.total_steps(trainer):
            trainer.should_stop, trainer.check_val_every_n_epoch, late = True, 1, False
        mine = watch.signal, late, time.monotonic() >= self._next_save
        signal, out_of_time, overdue = largest_over_ranks(mine, pl_module.device)
        self.save_due = bool(signal or out_of_time or overdue)
        if overdue:
            self._next_save = time.monotonic() + self._interval
        where = f"at step {step:,}. The same command goes on from there."
        if signal:
            self.stop = Stopped(f"Stopped by {Signals(signal).name} {where}", 128 + signal)
        elif out_of_time:
            self.stop = Stopped(f"Out of time {where}", OUT_OF_TIME)
