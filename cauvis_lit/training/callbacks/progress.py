"""Progress bars. Lightning's own read figures from the device in every step, which stalls it."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from cauvis_lit.utils.console import progress_bar


class ProgressBar(Callback):
    def __init__(self, enabled: bool | None) -> None:
        self._enabled = enabled is not False
        self._bar = progress_bar(enabled=False)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        title = f"epoch {trainer.current_epoch + 1} of {trainer.max_epochs}"
        self._start(trainer, title, trainer.num_training_batches)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = trainer.num_val_batches
        self._start(trainer, "validating", sum(batches) if isinstance(batches, list) else batches)

    def _start(self, trainer: Trainer, title: str, total: float) -> None:
        self._stop()
        self._bar = progress_bar(self._enabled and trainer.is_global_zero)
        self._task = self._bar.add_task(title, total=total)
        self._bar.start()

    def _advance(self, *_: Any, **__: Any) -> None:
        self._bar.advance(self._task)

    def _stop(self, *_: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    on_train_batch_end = on_validation_batch_end = _advance
    on_train_epoch_end = on_validation_end = on_exception = _stop  # type: ignore[assignment]
