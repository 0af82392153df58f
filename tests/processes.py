"""Real processes that start at once: they fork from a server that has imported the libraries."""

import importlib.util
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import torch

from cauvis_lit.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["cauvis_lit.commands.demo", "torch._dynamo"])


class Process:
    """`cauvis-lit ARGV`, or `python ARGV` for a script, in a process group of its own."""

    def __init__(self, *argv, folder=".", **environment):
        paths = os.pathsep.join([str(Path(__file__).parent.parent), *sys.path[1:]])
        environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | environment
        self.output, writer = _CONTEXT.Pipe(duplex=False)
        arguments = list(map(str, argv)), Path(folder).absolute(), environment, writer
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        with writer:
            self._process.start()

    def finish(self):
        """The exit status and the output. It fails if a rank or a worker outlives the process."""
        printed = b""
        try:
            self._process.join(240)
            while not self.output.closed:
                assert select.select([self.output], [], [], 4)[0], "a process is still running"
                if not (chunk := os.read(self.output.fileno(), 2**16)):
                    self.output.close()
                printed += chunk
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        assert b"Traceback" not in printed, printed.decode()
        return self._process.exitcode, printed.decode()


def start_ranks(count, *argv, rank_variable="LOCAL_RANK", **options):
    """Starts every rank itself, as a cluster's launcher would."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        options |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    return [Process(*argv, **options, **{rank_variable: str(rank)}) for rank in range(count)]


def on_ranks(count, *argv, **options):
    """Runs a command that must succeed on CPU ranks, and returns rank 0's output."""
    hardware = f"--trainer.devices={count}", "--trainer.accelerator=cpu"
    results = [rank.finish() for rank in start_ranks(count, *argv, *hardware, **options)]
    assert [status for status, _ in results] == [0] * count, results
    return results[0][1]


def _run(argv, folder, environment, output):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    torch.set_num_threads(1)
    if argv[0].endswith(".py"):
        sys.argv, status = argv, 0
        runpy.run_path(argv[0], run_name="__main__")
    else:
        # Lightning starts further ranks with the command line that it finds in these two.
        sys.argv = ["cauvis-lit", *argv]
        sys.modules["__main__"].__spec__ = importlib.util.find_spec("cauvis_lit.__main__")
        status = main(argv)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)
