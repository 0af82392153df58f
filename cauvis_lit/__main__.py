"""The entry point: runs `cli.main`, and manages the start and the end of the process."""

import atexit
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

# A step on a CPU allocates and frees tens of gigabytes. These glibc settings keep freed memory
# for reuse, in huge pages, and let the small fragments left by alignment merge again.
_MALLOC = {"mmap_max": 0, "trim_threshold": 2**60, "hugetlb": 1, "mxfast": 0, "tcache_count": 0}


def run() -> int:
    _tune_allocator()
    status = [1]
    atexit.register(_skip_collective_shutdown, status)  # Registered first, so it runs last.
    from cauvis_lit.cli import main

    status[0] = main()
    return status[0]


def _tune_allocator() -> None:
    """glibc reads its settings only at start-up, so this restarts the process with them."""
    on_cpu = not Path("/dev/nvidiactl").exists() or any(arg.endswith("cpu") for arg in sys.argv)
    if on_cpu and platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ:
        tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"GLIBC_TUNABLES": tunables})


def _skip_collective_shutdown(status: list[int]) -> None:
    """NCCL's destructor can wait for the other ranks, which may be waiting for this one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status[0])


if __name__ == "__main__":
    sys.exit(run())
