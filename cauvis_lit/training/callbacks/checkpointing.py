"""Saving a run as `last.ckpt` and `best.ckpt`, and resuming it exactly.

Lightning's `ModelCheckpoint` writes a file elsewhere and moves it, which a kill can corrupt, and
its `last.ckpt` goes stale. Here the step count is the whole position of a run.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import move_data_to_device

from cauvis_lit.errors import UserError
from cauvis_lit.training.callbacks.stopping import ValidateLastStep
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.log import RunLog
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.private_apis import move_loop_to
from cauvis_lit.training.run import Run


@dataclass(frozen=True)
class RunLength:
    total_steps: int
    steps_per_epoch: int

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0 or step == self.total_steps


class Saver(callbacks.Checkpoint):
    """Saves the run before each validation and after it, so a signal never waits for one.

    Args:
        run: The folder.
        log: Its position is saved too.
        length: Of the run.
        constants: The entries of `Checkpoint.training` that training does not change.
        best_score: That of `best.ckpt`, in a resumed run.
    """

    def __init__(
        self,
        run: Run,
        log: RunLog,
        length: RunLength,
        constants: Mapping[str, Any],
        best_score: float = -math.inf,
    ) -> None:
        self.run, self.run_log, self.length, self.constants = run, log, length, constants
        self._best_score, self._score, self._saved_step = best_score, -math.inf, -1

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._ends_epoch(trainer) and _saves_this_epoch(trainer):
            self._save(trainer, validation_due=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, DetectionModule)
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._score = pl_module.evaluator.main_score

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _saves_this_epoch(trainer):
            self._save(trainer, validation_due=False)

    def save_step(self, trainer: Trainer) -> None:
        """Save the step that has just ended, unless it is saved already."""
        if self._saved_step != trainer.global_step:
            self._save(trainer, validation_due=self._ends_epoch(trainer))

    def _ends_epoch(self, trainer: Trainer) -> bool:
        return trainer.should_stop or self.length.ends_epoch(trainer.global_step)

    def _save(self, trainer: Trainer, validation_due: bool) -> None:
        module = trainer.lightning_module
        assert isinstance(module, DetectionModule)
        module.loss_monitor.read_last_step(trainer)
        # Until the first validation both scores are -inf, so the latest step counts as the best.
        is_best = self._score >= self._best_score
        self._best_score, self._score = max(self._score, self._best_score), -math.inf
        if trainer.is_global_zero:
            with module.ema.swapped_in():
                checkpoint = Checkpoint.of(module.detector, module.hparams, self.run.best)
            checkpoint.global_step, checkpoint.images = trainer.global_step, module.image_hashes
            if not all(tensor.isfinite().all() for tensor in checkpoint.state_dict.values()):
                step = trainer.global_step
                raise UserError(f"step {step}: the weights are not finite, and were not saved")
            if is_best and self.run.last.exists():
                checkpoint.write()  # First, so that `last.ckpt` never has a score without its file.
            checkpoint.path = self.run.last
            checkpoint.training = self._training_state(trainer) | {"scoring_due": validation_due}
            checkpoint.write()
            self.run.ensure_best(checkpoint)
        trainer.strategy.barrier()
        self._saved_step = trainer.global_step

    def _training_state(self, trainer: Trainer) -> dict[str, Any]:
        states = {c.state_key: c.state_dict() for c in trainer.callbacks}  # type: ignore[attr-defined]
        return {
            **self.constants,
            "optimizer": move_data_to_device(trainer.optimizers[0].state_dict(), "cpu"),
            "lr_scheduler": trainer.lr_scheduler_configs[0].scheduler.state_dict(),
            "loss_scaler": trainer.precision_plugin.state_dict(),
            "best_score": self._best_score,
            "log": self.run_log.position(),
            "callbacks": {key: state for key, state in states.items() if state},
        }


def _saves_this_epoch(trainer: Trainer) -> bool:
    """An epoch of a small data set takes little longer than a save."""
    interval = trainer.check_val_every_n_epoch or 1
    return trainer.should_stop or (trainer.current_epoch + 1) % interval == 0


class Resume(Callback):
    """Restores what `Saver` saved in `Checkpoint.training`, and the position of the loop."""

    def __init__(self, step: int, state: dict[str, Any], length: RunLength) -> None:
        self.step, self.state, self.length = step, state, length

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, state, length, optimizer = self.step, self.state, self.length, trainer.optimizers[0]
        optimizer.load_state_dict(state.pop("optimizer"))  # Popped, to free the memory.
        for group in optimizer.param_groups:
            group["steps"] = step  # Not every checkpoint has this count.
        trainer.lr_scheduler_configs[0].scheduler.load_state_dict(state.get("lr_scheduler", {}))
        if scaler := state.get("loss_scaler"):
            trainer.precision_plugin.load_state_dict(scaler)
        saved = state.pop("callbacks")
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in saved:
                callback.load_state_dict(saved[callback.state_key])
        # A run that was to end within an epoch may have been made longer since.
        due = state.get("scoring_due") and length.ends_epoch(step)
        end_step = partial(ValidateLastStep(length.total_steps).on_train_batch_end, trainer)
        move_loop_to(trainer, step, length.steps_per_epoch, end_step if due else None)
