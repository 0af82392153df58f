"""Which images each rank gets in each step. No choice depends on an earlier random draw."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler


class Share(NamedTuple):
    """The images that one rank takes in one optimiser step."""

    batches: list[list[int]]
    epoch: int
    idle: bool  # The step has no image for this rank, which runs a placeholder with zero weight.
    seed_each_image: bool = False  # Makes the result independent of the images in a forward pass.


@dataclass(frozen=True)
class StepPlan:
    """Divides the training images into steps, and each step among the ranks.

    A step holds the same images on any number of ranks, and an epoch holds each image once.
    """

    images: int
    seed: int
    batch_size: int
    device_batch_size: int
    rank: int
    ranks: int
    seed_each_image: bool = False

    def epoch(self, epoch: int) -> list[Share]:
        """This rank's share of each step of the epoch."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self.images).tolist()
        shares, part = [], share_of(self.batch_size, self.rank, self.ranks)
        for step in cut(order, self.batch_size):
            # Every rank must join each step's gradient all-reduce, if only with zeros.
            batches = cut(step[part] or step[:1], self.device_batch_size)
            shares.append(Share(batches, epoch, not step[part], self.seed_each_image))
        return shares


class RankSampler(DistributedSampler[Any]):
    """Yields items that are already this rank's own.

    It is a `DistributedSampler` so that Lightning does not divide them among the ranks again.

    Args:
        length: The number of items in a whole pass.
        items: Called at the start of each pass.
    """

    def __init__(self, length: int, items: Callable[[], Iterable[Any]]) -> None:
        self.num_samples, self.items, self.shuffle = length, items, False

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items())


def run_length(max_epochs: int, max_steps: int, steps_per_epoch: int) -> int:
    """The steps until the first limit is reached, or 0. As in Lightning, -1 means no limit."""
    return min((n for n in (max_epochs * steps_per_epoch, max_steps) if n > 0), default=0)


def share_of(batch_size: int, rank: int, ranks: int) -> slice:
    """A rank's images in a step. If they don't divide evenly, the first ranks take one more."""
    each, left_over = divmod(batch_size, ranks)
    return slice(*(n * each + min(n, left_over) for n in (rank, rank + 1)))


def idle_devices(batch_size: int, ranks: int) -> str | None:
    """A warning if some devices get fewer images than others."""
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
    """One rank's batches for inference. The batches are the same on any number of ranks.

    Some batches are repeated so that all ranks have equally many. Merge the results by index.
    """
    batches = cut(list(range(images)), batch_size)
    return list(islice(cycle(batches), rank, len(batches) + -len(batches) % ranks, ranks))


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def cut(items: Sequence[int], size: int) -> list[list[int]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
