"""An exponential moving average (EMA) of the trainable weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cauvis_lit.detector import Detector


class EMA(Callback):
    """The detector holds the average during validation, in checkpoints and after training.

    At a decay of 0 this does nothing. Lightning's `WeightAveraging` would also copy the frozen
    ViT, and average it in every step.
    """

    state_key = "Averager"  # The key in existing checkpoints.

    def __init__(self, detector: Detector, decay: float) -> None:
        self.detector, self.decay = detector, decay
        self._average: dict[str, Tensor] = {}
        self._raw: dict[str, Tensor] = {}  # The optimiser's weights, while the average is in use.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._average, self._raw = {}, {}

    def state_dict(self) -> dict[str, Tensor]:
        """The optimiser's weights, since a checkpoint's `state_dict` holds the average."""
        raw = self._raw or self._weights()
        return {name: weight.to("cpu", copy=True) for name, weight in raw.items()}

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self._raw = state_dict

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average = self._copy()  # A resumed run has just loaded the average.
        self._swap_out()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.decay:
            # The decay starts low, or the random initial weights would linger in the average.
            decay = min(self.decay, trainer.global_step / (trainer.global_step + 9))
            average, weights = list(self._average.values()), list(self._weights().values())
            get_ema_multi_avg_fn(decay)(average, weights, None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._swap_in()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._swap_out()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_in()
        self._average = {}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Within this context the detector holds the average."""
        already = bool(self._raw)
        self._swap_in()
        try:
            yield
        finally:
            if not already:
                self._swap_out()

    def _swap_in(self) -> None:
        if self._average and not self._raw:
            self._raw = self._copy()
            self._load(self._average)
            for adapter in self.detector.adapters():
                adapter.after_step()

    def _swap_out(self) -> None:
        self._load(self._raw)
        self._raw = {}

    def _weights(self) -> dict[str, Tensor]:
        named = self.detector.named_parameters() if self.decay else ()
        return {name: weight.detach() for name, weight in named if weight.requires_grad}

    def _copy(self) -> dict[str, Tensor]:
        return {name: weight.clone() for name, weight in self._weights().items()}

    @torch.no_grad()
    def _load(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.detector.get_parameter(name).copy_(value)
