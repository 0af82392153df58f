"""The learning rate over a run: a linear warm-up, then constant, then a tenth of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cauvis_lit.errors import require_fraction, require_not_negative

_LONGEST_WARMUP = 0.1  # As a fraction of the run.


@dataclass(frozen=True)
class Schedule:
    """See `DetectionModule` for the arguments.

    The rate is constant for most of a run, so a run whose length is changed on the way has had
    nearly the rates of a new one of that length.
    """

    warmup_steps: int
    lr_drop_fraction: float
    lr_drop_epochs: Sequence[int] | None

    def __post_init__(self) -> None:
        require_not_negative("model", warmup_steps=self.warmup_steps)
        require_fraction("model", lr_drop_fraction=self.lr_drop_fraction)

    def factors(self, step: int, epoch: int, total_steps: int | None) -> tuple[float, float]:
        """The factors of the drops and of the warm-up, for a step that is counted from 1."""
        warmup, drops = self.warmup_steps, 0
        if self.lr_drop_epochs is not None:
            drops = sum(epoch >= drop for drop in self.lr_drop_epochs)
        elif total_steps:
            warmup = min(warmup, math.ceil(_LONGEST_WARMUP * total_steps))
            # The margin lets 0.833333333 of 12 epochs be 10 of them.
            drops = step > max(1, self.lr_drop_fraction * total_steps + 0.01)
        return 0.1**drops, min(1, step / max(1, warmup))
