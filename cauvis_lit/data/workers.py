"""DataLoader workers that ignore Ctrl-C, and exit when their parent does."""

import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.context import BaseContext

import cv2


def worker_context() -> BaseContext | None:
    if sys.platform != "linux" or not hasattr(os, "fork"):
        return None
    from cauvis_lit.data.fork import Context

    return Context()


def start_worker(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(0)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """PyTorch's workers outlive a killed parent by seconds, or forever if their queue is full."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
