"""Refusing Trainer settings with which `DetectionModule` would train wrongly."""

from lightning import Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.errors import UserError

_REFUSED_CALLBACKS = {
    callbacks.WeightAveraging: "use model.average_decay",
    callbacks.StochasticWeightAveraging: "use model.average_decay",
    callbacks.GradientAccumulationScheduler: "a step always has data.batch_size images",
    callbacks.BatchSizeFinder: "set data.device_batch_size",
    callbacks.LearningRateFinder: "set model.lr",
}


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    replicates = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    refused = {
        "accumulate_grad_batches": (
            trainer.accumulate_grad_batches != 1,
            "the module accumulates gradients itself; set data.batch_size",
        ),
        "gradient_clip_val": (
            bool(trainer.gradient_clip_val),
            "the module clips gradients itself; set model.clip_norm",
        ),
        "overfit_batches": (
            bool(trainer.overfit_batches),  # type: ignore[attr-defined]
            "each epoch is reshuffled; train on a smaller data set",
        ),
        "precision": (trainer.precision not in DTYPES, f"use one of {', '.join(DTYPES)}"),
        "strategy": (
            not replicates or isinstance(strategy, DeepSpeedStrategy),
            "the model cannot be sharded; use auto or ddp",
        ),
    }
    for name, (is_refused, advice) in refused.items():
        if is_refused:
            raise UserError(f"trainer.{name} is not supported as set: {advice}")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, advice in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                name = type(callback).__name__
                raise UserError(f"trainer.callbacks: {name} is not supported; {advice}")
