"""Refusing Trainer settings with which `DetectionModule` would train wrongly."""

from lightning import Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.errors import UserError

ADVICE = {
    "trainer.accumulate_grad_batches": "the module accumulates gradients; set data.batch_size",
    "trainer.gradient_clip_val": "the module clips gradients; set model.clip_norm",
    "trainer.overfit_batches": "each epoch is reshuffled; train on a smaller data set",
    "trainer.precision": f"use one of {', '.join(DTYPES)}",
    "trainer.strategy": "the model cannot be sharded; use auto or ddp",
}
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
        "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches != 1,
        "trainer.gradient_clip_val": trainer.gradient_clip_val,
        "trainer.overfit_batches": trainer.overfit_batches,  # type: ignore[attr-defined]
        "trainer.precision": trainer.precision not in DTYPES,
        "trainer.strategy": not replicates or isinstance(strategy, DeepSpeedStrategy),
    }
    for key, is_refused in refused.items():
        if is_refused:
            raise UserError(f"{key} is not supported as set: {ADVICE[key]}")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, advice in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                name = type(callback).__name__
                raise UserError(f"trainer.callbacks: {name} is not supported; {advice}")
