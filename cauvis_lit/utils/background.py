"""Background threads with bounded queues, so that I/O overlaps with the model."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def background(threads: int) -> Iterator[Callable[..., None]]:
    """Yields `submit(function, *arguments)`. A job's error is raised by a later call or on exit."""
    waiting = deque[Future[object]]()

    def submit(function: Callable[..., object], *arguments: object) -> None:
        while len(waiting) > 4 * threads:
            waiting.popleft().result()
        waiting.append(pool.submit(function, *arguments))

    with ThreadPoolExecutor(threads) as pool:
        yield submit
        for job in waiting:
            job.result()


def prefetch[T](items: Iterator[T]) -> Iterator[T]:
    """Yields the same items, and computes the next one while the caller uses the current one."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
