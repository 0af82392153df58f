"""Exchanges between ranks, which do nothing in a single process."""

from typing import TypeVar

from torch import Tensor, distributed

T = TypeVar("T")


def count_ranks() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def sum_over_ranks(values: Tensor) -> Tensor:
    if count_ranks() > 1:
        distributed.all_reduce(values)
    return values


def gather(mine: dict[int, T]) -> dict[int, T]:
    """On the first rank, all ranks' results by image. An image that two ranks ran counts once."""
    if count_ranks() == 1:
        return mine
    parts: list[dict[int, T]] = [{} for _ in range(count_ranks())]
    distributed.gather_object(mine, None if distributed.get_rank() else parts)
    return {index: result for part in parts for index, result in part.items()}
