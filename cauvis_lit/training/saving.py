"""Saving a run after each epoch, and putting it back where it was."""

import math
from collections.abc import Mapping
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from cauvis_lit.console import err
from cauvis_lit.detector import Detector
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.run import Run
from cauvis_lit.training.scoring import Scorer

_DECIDES = "ap50_published"  # Of the source domain: no unseen image may choose a checkpoint.


class Saver(Callback):
    """Keeps `last.ckpt` and `best.ckpt`.

    Lightning's own checkpoints are written elsewhere and moved, which a kill can ruin; its `last`
    goes stale; and it resumes at the wrong images. Here the step count is the whole position.
    """

    def __init__(self, run: Run, settings: Mapping[str, Any], scorer: Scorer) -> None:
        self.run, self.settings, self.scorer = run, settings, scorer
        self.identity: dict[str, Any] = {}
        self.compiled = False
        self.resumed: Checkpoint | None = None
        self._best, self._score = -math.inf, -math.inf

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.resumed is None:
            return
        step, state = self.resumed.global_step, self.resumed.training
        assert state is not None
        self.resumed, self._best = None, state["best_score"]
        trainer.optimizers[0].load_state_dict(state["optimizer"])
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][callback.state_key])
        epochs: Any = trainer.fit_loop.epoch_progress.current
        steps = trainer.fit_loop.epoch_loop
        epochs.processed = epochs.completed = step // self.scorer.data.steps_per_epoch(trainer)
        steps.manual_optimization.optim_step_progress.total.completed = step
        steps._batches_that_stepped = step

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._score = self.scorer.source[_DECIDES] or 0.0
            if trainer.is_global_zero:
                err.print(f"epoch {trainer.current_epoch + 1}  {_DECIDES} {100 * self._score:.1f}")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Until some epoch has been scored, the latest is the best.
        is_best, self._best = self._score >= self._best, max(self._score, self._best)
        self._score = -math.inf
        if trainer.is_global_zero:
            assert isinstance(pl_module.detector, Detector)
            self._save(trainer, pl_module.detector, is_best)
        trainer.strategy.barrier()

    def _save(self, trainer: Trainer, detector: Detector, is_best: bool) -> None:
        checkpoint = Checkpoint.of(detector, self.settings, self.run.best)
        checkpoint.global_step = trainer.global_step
        if not all(tensor.isfinite().all() for tensor in checkpoint.state_dict.values()):
            raise UserError(
                f"step {trainer.global_step}: the weights are not finite; none is saved"
            )
        if is_best and self.run.last.exists():
            checkpoint.write()  # First, so that `last` never tells of a best that is not there.
        states = {c.state_key: c.state_dict() for c in trainer.callbacks}  # type: ignore[attr-defined]
        checkpoint.path, checkpoint.training = (
            self.run.last,
            {
                "identity": self.identity,
                "compiled": self.compiled,
                "optimizer": trainer.optimizers[0].state_dict(),
                "best_score": self._best,
                "callbacks": {key: state for key, state in states.items() if state},
            },
        )
        checkpoint.write()
        self.run.ensure_best(checkpoint)
