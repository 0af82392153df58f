"""Which images each device gets, and when. Nothing here depends on an earlier draw."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np


class Share(NamedTuple):
    """The images that one device takes in one optimiser step."""

    batches: list[list[int]]
    epoch: int
    idle: bool
    apart: bool = False  # Whether each image trains as it would in a forward pass of its own.


class EpochPlan(Sequence[Share]):
    """One device's shares of the given steps of an epoch.

    A step holds the same images on any number of devices, and an epoch holds each image once.
    """

    def __init__(
        self,
        images: int,
        seed: int,
        epoch: int,
        steps: range,
        batch_size: int,
        device_batch_size: int,
        rank: int,
        ranks: int,
        apart: bool = False,
    ) -> None:
        self.order = np.random.default_rng([seed, epoch]).permutation(images)
        self.epoch, self.steps, self.apart = epoch, steps, apart
        self.batch_size, self.device_batch_size = batch_size, device_batch_size
        self.share = share_of(batch_size, rank, ranks)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Share:  # type: ignore[override]
        step = self.order[self.steps[index] * self.batch_size :][: self.batch_size].tolist()
        mine = step[self.share]
        # Every device must join each step's exchange of gradients, if only with zeros.
        batches = cut(mine or step[:1], self.device_batch_size)
        return Share(batches, self.epoch, not mine, self.apart)


def run_length(max_epochs: int, max_steps: int, steps_per_epoch: int) -> int:
    """The steps until the first limit is reached. As in Lightning, -1 sets no limit."""
    return min((n for n in (max_epochs * steps_per_epoch, max_steps) if n > 0), default=0)


def share_of(batch_size: int, rank: int, ranks: int) -> slice:
    """A rank's images in a step. Where they don't divide evenly, the first ranks take one more."""
    each, left_over = divmod(batch_size, ranks)
    return slice(*(n * each + min(n, left_over) for n in (rank, rank + 1)))


def idle_devices(batch_size: int, ranks: int) -> str | None:
    """What to say if some devices have less to do than others."""
    each, busy = divmod(batch_size, ranks)
    if not busy:
        return None
    how = f"take {each} of a step's images and wait for those that take {each + 1}"
    return (
        f"data.batch_size is {batch_size}, so {ranks - busy} of {ranks} devices "
        f"{how if each else 'will idle'}. --data.batch_size {(each + 1) * ranks} would keep all "
        "busy, but changes the recipe."
    )


def deal_batches(images: int, batch_size: int, rank: int, ranks: int) -> list[list[int]]:
    """One device's batches for inference. They are the same batches on any number of devices.

    Batches are repeated until all devices have equally many, so results are merged by index.
    """
    batches = cut(list(range(images)), batch_size)
    return list(islice(cycle(batches), rank, len(batches) + -len(batches) % ranks, ranks))


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def cut(items: list[int], size: int) -> list[list[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
