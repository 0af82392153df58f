"""Runs a function in its own process, and reports a crash or a hang as its result."""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from cauvis_lit.errors import UserError

Result = dict[str, Any]
"""`status` is pass, fail or skipped, and `detail` says why. A check may add what it measured."""


class Skipped(Exception):
    """The check does not apply here."""


def isolated(function: Callable[..., Result], *arguments: object, seconds: float) -> Result:
    """Call it in an empty folder. After `seconds` it is ended, and the result has `timed_out`."""
    context: Any = multiprocessing.get_context("forkserver" if hasattr(os, "fork") else "spawn")
    # The server imports these once and never starts CUDA, so each process is quick and fresh.
    context.set_forkserver_preload(["cauvis_lit.commands.doctor", "cauvis_lit.commands.fit"])
    # Python's resource tracker would warn of the semaphores of each process that is ended.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    start = time.monotonic()
    reader, writer = context.Pipe(duplex=False)
    with (
        tempfile.TemporaryDirectory(prefix="cauvis-", ignore_cleanup_errors=True) as folder,
        reader,
    ):
        process = context.Process(target=_call, args=(function, arguments, Path(folder), writer))
        with writer:
            _start(process)
        try:
            if reader.poll(seconds):
                result = reader.recv()
            else:
                result = {"status": "fail", "timed_out": True}
                result["detail"] = f"no result within {seconds:.0f} s"
        except (EOFError, BrokenPipeError):
            process.join()
            result = {"status": "fail", "detail": f"its process ended with {process.exitcode}"}
        finally:
            _kill_group(process.pid)
            process.kill()
            process.join()
        if result["status"] == "fail":
            with suppress(OSError):
                result["output"] = Path(folder, "output").read_text(errors="replace")[-4000:]
    return result | {"seconds": round(time.monotonic() - start, 1)}


def _start(process: BaseProcess) -> None:
    """The first start also starts Python's resource tracker, which unblocks Ctrl-C."""
    if not hasattr(signal, "pthread_sigmask"):
        process.start()
        return
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    process.start()


def _call(
    function: Callable[..., Result], arguments: tuple[object, ...], folder: Path, pipe: Connection
) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # So that the ranks, workers and compilers that it starts end with it.
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    os.chdir(folder)
    with Path("output").open("wb") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    try:
        result = {"status": "pass"} | function(*arguments)
    except Skipped as reason:
        result = {"status": "skipped", "detail": str(reason)}
    except UserError as error:
        result = {"status": "fail", "detail": str(error)}
    except Exception as error:
        traceback.print_exc()
        result = {"status": "fail", "detail": f"{type(error).__name__}: {error}"}
    sys.stderr.flush()
    pipe.send(result)


def _end_with_parent(folder: Path) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        _kill_group(os.getpid())
        os._exit(1)


def _kill_group(leader: int) -> None:
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
