"""How training ends: at its last step, which is always scored, or when its time is up."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, Timer

from cauvis_lit.data import DetectionData
from cauvis_lit.errors import UserError


def total_steps(trainer: Trainer, data: DetectionData) -> int:
    steps = (trainer.max_epochs or 0) * data.steps_per_epoch(trainer)
    return steps if trainer.max_steps < 0 else min(steps, trainer.max_steps)


class Ending(Callback):
    """`max_time` is for one start of the run, and stopping for it changes none of its results."""

    def __init__(self, data: DetectionData, max_time: Any) -> None:
        self.data, self.out_of_time = data, False
        try:
            self._timer = Timer(max_time, verbose=False)
        except Exception as error:  # Lightning's own type, or any of `timedelta`'s.
            raise UserError(f'trainer.max_time: {max_time} is not "DD:HH:MM:SS"') from error

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._timer.on_train_start(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        left = self._timer.time_remaining()  # None without a limit.
        if trainer.global_step == total_steps(trainer, self.data):
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
        elif left is not None and trainer.strategy.broadcast(left <= 0):
            trainer.should_stop = self.out_of_time = True
            if trainer.global_step % self.data.steps_per_epoch(trainer):
                trainer.limit_val_batches = 0  # Lightning validates whenever it is told to stop.
