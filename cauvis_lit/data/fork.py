"""Forked loader processes that are sure to start. Only Linux imports this."""

import multiprocessing
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

_PATIENCE = 10.0  # Seconds. A fork reports back within milliseconds.


class _Worker(ForkProcess):
    """Forked again if it never runs.

    A child of Python 3.11 hangs for good if, at the fork, another thread was just entering the
    interpreter. The threads that exchange tensors between ranks do so after every exchange.
    """

    running: Connection

    @staticmethod
    def _Popen(process_obj: Any) -> Any:
        while True:
            report, process_obj.running = multiprocessing.Pipe(duplex=False)
            with report:
                with process_obj.running:
                    child = ForkProcess._Popen(process_obj)
                if report.poll(_PATIENCE):
                    return child
            child.kill()
            child.wait()

    def run(self) -> None:
        self.running.send_bytes(b"")
        super().run()


class Context(ForkContext):
    Process = _Worker
