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
    ) -> None:
        self.order = np.random.default_rng([seed, epoch]).permutation(images)
        self.epoch, self.steps, self.rank = epoch, steps, rank
        self.batch_size, self.device_batch_size = batch_size, device_batch_size
        self.share_size = batch_size // ranks

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Share:  # type: ignore[override]
        step = self.order[self.steps[index] * self.batch_size :][: self.batch_size].tolist()
        mine = step[self.rank * self.share_size :][: self.share_size]
        # Every device must join each step's exchange of gradients, if only with zeros.
        return Share(cut(mine or step[:1], self.device_batch_size), self.epoch, idle=not mine)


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
