"""A thread that ends the process on a signal, or when one of its ranks has died.

The signals are blocked and polled, for three reasons. A handler runs only when the main thread
does, which may be stuck in a collective. Lightning and PyTorch install handlers of their own. And
a new worker or rank inherits the block, so it is protected while it starts. Windows cannot block
signals, so there a handler records them.
"""

import multiprocessing
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from signal import SIGINT, Signals
from subprocess import Popen, TimeoutExpired
from typing import NoReturn

from cauvis_lit.errors import LostRank, Stopped, UserError

LAUNCHER = "CAUVIS_LIT_LAUNCHER"
"""The environment variable with the id of the process that started this rank, if we did."""

_STOPS = {
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
}
_POLL_SECONDS = 0.05
# Gloo reports a lost peer as a plain RuntimeError, so only the message identifies it.
_LOST_RANK = re.compile("Connection (closed|reset)|Broken pipe|remote process exited")


class _BlockedSignals:
    @contextmanager
    def collected(self) -> Iterator[None]:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            yield
        finally:
            for number in self.pending():  # Ignoring a signal discards it.
                signal.signal(number, signal.signal(number, signal.SIG_IGN))
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def pending(self) -> set[int]:
        return signal.sigpending() & _STOPS

    def take(self) -> int:
        return signal.sigwait(self.pending())


class _HandledSignals:
    def __init__(self) -> None:
        self._received: list[int] = []

    @contextmanager
    def collected(self) -> Iterator[None]:
        self._received.clear()
        before = {n: signal.signal(n, lambda n, _: self._received.append(n)) for n in _STOPS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def pending(self) -> set[int]:
        return set(self._received)

    def take(self) -> int:
        return self._received.pop(0)


_signals = _BlockedSignals() if hasattr(signal, "pthread_sigmask") else _HandledSignals()


class Interrupted(BaseException):
    """Ctrl-C in a Python call. At a KeyboardInterrupt, Lightning would exit the process."""


class Watch:
    def __init__(self) -> None:
        self.unsaved = False
        """While true, the main thread must poll `signal`. A second Ctrl-C still exits at once."""
        self.ranks: list[Popen[bytes]] = []
        """The other ranks of this node, if this process started them."""
        self.resumes = False
        """Whether to tell the user that the same command resumes after a stop."""
        self._signal, self._launcher = 0, 0

    @property
    def signal(self) -> int:
        """The number of the signal that has asked for a stop, or 0."""
        return self._signal or max(_signals.pending(), default=0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter this before any other thread starts, so that all of them block the signals."""
        self.unsaved, self.resumes, self.ranks, self._signal = False, False, [], 0
        self._launcher = int(os.environ.pop(LAUNCHER, 0))
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=[done], name="watch", daemon=True)
        with _signals.collected():
            thread.start()
            try:
                with self._reported_once():
                    yield
            finally:
                done.set()
                thread.join()
                self._kill_children()

    @contextmanager
    def watching_ctrl_c(self) -> Iterator[None]:
        """For a call from a user's program, which must go on. Only its main thread gets signals."""

        def handle(*_: object) -> None:
            is_second, self._signal = self._signal, SIGINT
            if is_second or not self.unsaved:
                raise Interrupted

        self.unsaved, self._signal, before = False, 0, signal.getsignal(SIGINT)
        handles = threading.current_thread() is threading.main_thread() and callable(before)
        if handles:
            signal.signal(SIGINT, handle)
        try:
            yield
            if self._signal:  # It came after the last step had looked for it.
                raise Interrupted
        finally:
            self._signal = 0
            if handles:
                signal.signal(SIGINT, before)

    @contextmanager
    def _reported_once(self) -> Iterator[None]:
        """Only the launcher reports a stop. It waits for its ranks, unless it has failed."""
        try:
            yield
        except Stopped:
            if not self._launcher:
                self._wait_for_ranks()
                raise
        except (UserError, RuntimeError) as error:
            lost = isinstance(error, RuntimeError) and _LOST_RANK.search(str(error))
            if lost or self._launcher:
                time.sleep(1)  # If the launcher or the thread knows the cause, it exits first.
            if lost:
                raise LostRank("another rank has ended; its output may say why") from error
            raise
        self._wait_for_ranks()

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(_POLL_SECONDS):
            if _signals.pending():
                before, self._signal = self._signal, _signals.take()
                if before == self._signal == SIGINT:
                    self._end(128 + SIGINT, "Stopped without saving.")
            if self._signal and not self.unsaved:
                self._end(128 + self._signal)
            if self._launcher not in (0, os.getppid()):
                self._end(1)
            for number, rank in enumerate(self.ranks, 1):
                if (status := rank.poll()) and status < 0:
                    self._end(128 - status, f"error: rank {number} died of {Signals(-status).name}")
                elif status:
                    self._end(status)  # If it failed, it has said why.

    def _end(self, status: int, message: str = "") -> NoReturn:
        if not message and status - 128 in _STOPS:
            message = f"Stopped by {Signals(status - 128).name}."
            message += " The same command resumes from the last save." if self.resumes else ""
        if message and not self._launcher:
            cursor = "\n\x1b[?25h" if os.isatty(2) else ""  # A progress bar hides it.
            with suppress(OSError):
                os.write(2, f"{cursor}{message}\n".encode())
        for rank in self.ranks:
            rank.kill()
        os._exit(status)

    def _wait_for_ranks(self) -> None:
        with suppress(TimeoutExpired):
            for rank in self.ranks:
                rank.wait(20)

    def _kill_children(self) -> None:
        workers = multiprocessing.active_children()  # At exit, Python would send them a SIGTERM.
        if workers and hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # PyTorch's handler reports their end.
        for worker in workers:
            worker.kill()
        for rank in self.ranks:
            rank.kill()
            rank.wait()


watch = Watch()
