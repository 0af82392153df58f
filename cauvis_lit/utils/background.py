"""Work beside the model, on threads, with a bound on what waits in memory."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def background(threads: int) -> Iterator[Callable[..., None]]:
    """Gives `later(function, *arguments)`. An error is raised by a later call, or at the end."""
    waiting = deque[Future[object]]()

    def later(function: Callable[..., object], *arguments: object) -> None:
        while len(waiting) > 4 * threads:
            waiting.popleft().result()
        waiting.append(pool.submit(function, *arguments))

    with ThreadPoolExecutor(threads) as pool:
        yield later
        for job in waiting:
            job.result()


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made while the one before it is used."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
