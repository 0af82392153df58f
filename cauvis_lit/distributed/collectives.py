"""Collective operations. In a single process they do nothing."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

_alone = False


def count_ranks() -> int:
    return distributed.get_world_size() if distributed.is_initialized() and not _alone else 1


def _rank() -> int:
    return distributed.get_rank() if count_ranks() > 1 else 0


@contextmanager
def alone() -> Iterator[None]:
    """Within this context the rank acts as a single process, without leaving its group."""
    global _alone
    _alone = True
    try:
        yield
    finally:
        _alone = False


def sum_over_ranks(values: Tensor) -> Tensor:
    if count_ranks() > 1:
        distributed.all_reduce(values)
    return values


def largest_over_ranks(values: Sequence[int], device: torch.device) -> list[int]:
    if count_ranks() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.long, device=device)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return tensor.tolist()


def from_each_rank[T](local: T) -> list[T]:
    values: list[Any] = [local] * count_ranks()
    if count_ranks() > 1:
        distributed.all_gather_object(values, local)
    return values


def fill_cache(fetch: Callable[[], object]) -> None:
    """Call `fetch` on rank 0, and then on one rank of each other node, whose cache may differ."""
    hosts, rank = from_each_rank(socket.gethostname()), _rank()
    for my_turn in (rank == 0, rank > 0 and hosts.index(hosts[rank]) == rank):
        if my_turn:
            fetch()
        from_each_rank(None)


def gather[T](local: dict[int, T]) -> dict[int, T]:
    """On rank 0, the results of all ranks by image. An image that two ranks ran counts once."""
    if count_ranks() == 1:
        return local
    parts: list[dict[int, T]] = [{} for _ in range(count_ranks())]
    distributed.gather_object(local, None if distributed.get_rank() else parts)
    distributed.barrier()  # NCCL may still be sending, and this rank may be about to exit.
    return {index: result for part in parts for index, result in part.items()}
