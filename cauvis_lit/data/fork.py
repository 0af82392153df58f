"""Forking DataLoader workers, with a retry if one hangs. It is imported only on Linux."""

import multiprocessing
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

_TIMEOUT_SECONDS = 10.0  # A healthy child reports back within milliseconds.


class _Worker(ForkProcess):
    """A process that is forked again if it never starts running.

    In Python 3.11 a child hangs forever if another thread was entering the interpreter at the
    moment of the fork. The threads of torch.distributed do that after every collective.
    """

    running: Connection

    @staticmethod
    def _Popen(process_obj: Any) -> Any:
        while True:
            report, process_obj.running = multiprocessing.Pipe(duplex=False)
            with report:
                with process_obj.running:
                    child = ForkProcess._Popen(process_obj)
                if report.poll(_TIMEOUT_SECONDS):
                    return child
            child.kill()
            child.wait()

    def run(self) -> None:
        self.running.send_bytes(b"")
        super().run()


class Context(ForkContext):
    Process = _Worker
