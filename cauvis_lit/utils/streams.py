"""Letting a command finish its files even if standard output or error is closed or full."""

import errno
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import wraps
from typing import Any, TextIO


def outlive_streams[**P](main: Callable[P, int]) -> Callable[P, int]:
    """If standard output was full, the command exits with 1. A closed one is not an error."""

    @wraps(main)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> int:
        stdout, stderr = _Stream(sys.stdout), _Stream(sys.stderr)
        with redirect_stdout(stdout), redirect_stderr(stderr):
            status = main(*arguments, **keywords)
        if stdout.error is None or stdout.error.errno in (errno.EBADF, errno.EPIPE):
            return status
        stderr.write(f"error: standard output: {stdout.error.strerror}. No file is affected.\n")
        return status or 1

    return guarded


class _Stream:
    """A stream that discards all further text after a write has failed."""

    def __init__(self, stream: TextIO | None) -> None:
        # Python gives None for a closed stream. Opening a file keeps its descriptor occupied.
        self._stream = stream or open(os.devnull, "w")  # noqa: PTH123, SIM115
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except UnicodeEncodeError:
            encoding = self._stream.encoding
            self.write(text.encode(encoding, "backslashreplace").decode(encoding))
        except OSError as error:
            self.error = error
            # Otherwise Python tries to flush the buffer again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)
