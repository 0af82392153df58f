"""A moving average of the weights that train."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cauvis_lit.detector import Detector
from cauvis_lit.structures import Step


class Averager(Callback):
    """The average is what is scored and saved. At a decay of 0 this does nothing.

    Lightning's `WeightAveraging` would copy the frozen ViT too, and average it in every step.
    """

    detector: Detector

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._average: dict[str, Tensor] = {}
        self._aside: dict[str, Tensor] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module.detector, Detector)
        self.detector = pl_module.detector
        self._average = self._copy()  # A resumed run has loaded the average, by now.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, step: Step, _: int
    ) -> None:
        if self.decay and step.batches:
            # It starts out short, or the random weights would stay in it for long.
            decay = min(self.decay, trainer.global_step / (trainer.global_step + 9))
            average, weights = list(self._average.values()), list(self._weights().values())
            get_ema_multi_avg_fn(decay)(average, weights, None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._put_in()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_out()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The detector holds the average meanwhile."""
        self._put_in()
        yield
        self._take_out()

    def state_dict(self) -> dict[str, Tensor]:
        """The weights themselves: a checkpoint has the average in their place."""
        return {name: weight.to("cpu", copy=True) for name, weight in self._weights().items()}

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self._set(state_dict)

    def _put_in(self) -> None:
        self._aside = self._copy()
        self._set(self._average)
        for adapter in self.detector.adapters() if self.decay else ():
            adapter.after_step()

    def _take_out(self) -> None:
        self._set(self._aside)
        self._aside = {}

    def _weights(self) -> dict[str, Tensor]:
        named = self.detector.named_parameters() if self.decay else ()
        return {name: weight.detach() for name, weight in named if weight.requires_grad}

    def _copy(self) -> dict[str, Tensor]:
        return {name: weight.clone() for name, weight in self._weights().items()}

    @torch.no_grad()
    def _set(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.detector.get_parameter(name).copy_(value)
