"""Saving a run, and putting it back where it was."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import move_data_to_device

from cauvis_lit.distributed.signals import watch
from cauvis_lit.errors import UserError
from cauvis_lit.training.callbacks.ema import Averager
from cauvis_lit.training.callbacks.evaluation import Scorer
from cauvis_lit.training.callbacks.loss_monitor import LossMonitor
from cauvis_lit.training.callbacks.stopping import Ending
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.log import RunLog
from cauvis_lit.training.run import Run
from cauvis_lit.utils.console import err

_DECIDES = "ap50_published"  # Of the source domain: no unseen image may choose a checkpoint.


@dataclass(eq=False)
class Saver(callbacks.Checkpoint):
    """Keeps `last.ckpt` and `best.ckpt`. Lightning calls a callback of this kind after all others.

    Lightning's own checkpoints are written elsewhere and moved, which a kill can ruin; its `last`
    goes stale; and it resumes at the wrong images. Here the step count is the whole position.

    A run is saved before each validation as well as after it, so a signal need not wait for one.
    """

    run: Run
    settings: Mapping[str, Any]
    run_log: RunLog
    monitor: LossMonitor
    averager: Averager
    scorer: Scorer
    ending: Ending
    identity: dict[str, Any] = field(default_factory=dict)
    images: dict[str, Any] | None = None
    compiled: bool = False
    pass_size: int | None = None  # The images of a forward pass, where the run chose them.
    resumed: Checkpoint | None = None

    def __post_init__(self) -> None:
        self.data = self.scorer.data
        self._best, self._score = -math.inf, -math.inf

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.resumed is None:
            return
        step, state = self.resumed.global_step, self.resumed.training
        assert state is not None
        self.resumed, self._best = None, state["best_score"]
        # A run that was to end within an epoch may have been made longer since.
        self.data.scoring_due = state.get("scoring_due", False) and self._closes(trainer, step)
        trainer.optimizers[0].load_state_dict(state["optimizer"])
        for group in trainer.optimizers[0].param_groups:
            group["steps"] = step  # The schedule's position, which not every checkpoint holds.
        if scaler := state.get("loss_scaler"):
            trainer.precision_plugin.load_state_dict(scaler)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][callback.state_key])
        epochs: Any = trainer.fit_loop.epoch_progress.current
        steps = trainer.fit_loop.epoch_loop
        epoch = (step - self.data.scoring_due) // self.data.steps_per_epoch(trainer)
        epochs.processed = epochs.completed = epoch
        steps.manual_optimization.optim_step_progress.total.completed = step
        steps._batches_that_stepped = step - self.data.scoring_due

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        watch.unsaved = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        closes = trainer.should_stop or self._closes(trainer, trainer.global_step)
        if (closes or self.ending.save_due) and not self.data.scoring_due:
            self._save(trainer, scoring_due=closes)
        if self.ending.stop:
            raise self.ending.stop

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        watch.unsaved = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            watch.unsaved, self._score = True, self.scorer.source[_DECIDES] or 0.0
            if trainer.is_global_zero:
                err.print(
                    f"epoch {trainer.current_epoch + 1}  validation: {_DECIDES} {self._score:.1%}"
                )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.data.scoring_due = False
        self._save(trainer, scoring_due=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        watch.unsaved = False

    def _closes(self, trainer: Trainer, step: int) -> bool:
        """Whether this step is the last of an epoch or of the run."""
        data = self.data
        return step % data.steps_per_epoch(trainer) == 0 or step == data.total_steps(trainer)

    def _save(self, trainer: Trainer, scoring_due: bool) -> None:
        self.monitor.catch_up(trainer)
        # Until some epoch has been scored, the latest is the best.
        is_best, self._best = self._score >= self._best, max(self._score, self._best)
        if trainer.is_global_zero:
            self._write(trainer, is_best, scoring_due)
        trainer.strategy.barrier()
        self._score = -math.inf

    def _write(self, trainer: Trainer, is_best: bool, scoring_due: bool) -> None:
        states = {c.state_key: c.state_dict() for c in trainer.callbacks}  # type: ignore[attr-defined]
        with self.averager.averaged():
            checkpoint = Checkpoint.of(self.averager.detector, self.settings, self.run.best)
            checkpoint.global_step = step = trainer.global_step
            checkpoint.images = self.images
            if not all(tensor.isfinite().all() for tensor in checkpoint.state_dict.values()):
                raise UserError(f"step {step}: the weights are not finite; none is saved")
            if is_best and self.run.last.exists():
                checkpoint.write()  # First, so that `last` never tells of a best that is not there.
            checkpoint.path = self.run.last
            checkpoint.training = {
                "identity": self.identity,
                "compiled": self.compiled,
                "optimizer": move_data_to_device(trainer.optimizers[0].state_dict(), "cpu"),
                "loss_scaler": trainer.precision_plugin.state_dict(),
                "pass_size": self.pass_size,
                "best_score": self._best,
                "scoring_due": scoring_due,
                "log": self.run_log.position(),
                "callbacks": {key: state for key, state in states.items() if state},
            }
            checkpoint.write()
            self.run.ensure_best(checkpoint)
