"""What the program needs of its host, and what the library does to its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from cauvis_lit.training.checkpoint import Checkpoint
from tests.helpers import TINY

# The libraries are imported first, since on Linux they take their own POSIX paths.
WITHOUT_POSIX = """
import multiprocessing.context, os, signal, sys, types
import albumentations, lightning, matplotlib.pyplot, timm, torch._dynamo

lightning.pytorch.trainer.connectors.signal_connector.signal = types.SimpleNamespace(**vars(signal))
for name in ("SIGUSR1", "SIGCHLD", "pthread_sigmask", "sigpending", "sigwait"):
    delattr(signal, name)
for name in ("fork", "sched_getaffinity", "killpg", "setsid"):
    delattr(os, name)
del multiprocessing.context.ForkContext, multiprocessing.context.ForkProcess
sys.modules.update(fcntl=None, resource=None)

from cauvis_lit.cli import main
from cauvis_lit.training import run

sys.modules["msvcrt"] = types.SimpleNamespace(locking=lambda *_: print("locked"), LK_NBLCK=2)
run.sys = types.SimpleNamespace(platform="win32")


class CtrlC(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            signal.raise_signal(signal.SIGINT)


for command in ("benchmark", "check", "demo", "doctor", "export", "inspect", "robustness"):
    __import__(f"cauvis_lit.commands.{command}")
fit = ["fit", "-c", sys.argv[1]]
assert main([*fit, "--trainer.callbacks+=__main__.CtrlC"]) == 130
assert main(fit) == 0
predict = ["predict", "--ckpt_path=checkpoints/tiny/best.ckpt", "--source=data/foggy", "--out=a"]
assert main(predict) == 0
"""


def test_one_device_trains_stops_and_predicts_without_posix(data):
    command = [sys.executable, "-c", WITHOUT_POSIX, TINY]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr
    assert "Stopped by SIGINT at step 2" in done.stdout
    assert done.stdout.count("locked") == 2
    assert Checkpoint.read(Path("checkpoints/tiny/last.ckpt")).global_step == 6


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_only_the_program_tunes_the_allocator(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    code = (
        "import os, cauvis_lit.cli as cli, cauvis_lit.__main__ as program; "
        "cli.main = lambda: print(os.environ.get('GLIBC_TUNABLES')); cli.main(); program.run()"
    )
    printed = subprocess.check_output([sys.executable, "-uc", code, "cpu"], text=True).split()
    assert printed[0] == "None"
    assert "glibc.malloc.mmap_max=0" in printed[-1]
