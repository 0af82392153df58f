"""Stops a run on two ranks again and again. `python -m tests.stops 50` does so at length."""

import csv
import json
import os
import random
import sys
import tempfile
import threading
import time
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1, Signals

import torch
from lightning.pytorch.callbacks import Callback

from cauvis_lit.data.synthetic import write_shapes
from cauvis_lit.training.checkpoint import Checkpoint
from tests.helpers import TINY, read_json
from tests.processes import Process

MOMENTS = ("start-up", "accumulation", "last batch", "save", "validation", "any")
SIGNALS = (SIGTERM, SIGUSR1, SIGKILL)
TARGETS = ("group", 0, 1)
STOPPER = "--trainer.callbacks+=tests.stops.Stopper"


class Stopper(Callback):
    """Sends the signal that the environment's STOP describes, from inside a rank."""

    def __init__(self):
        self.moment, self.number, self.target, self.delay = json.loads(os.environ["STOP"])

    def reach(self, moment):
        if moment == self.moment and self.trainer.global_rank == (self.target == 1):
            self.moment = None
            Path("sent").write_text(str(self.trainer.global_step))
            os.kill(0 if self.target == "group" else os.getpid(), self.number)
            time.sleep(60 if moment in ("start-up", "validation") else 0.1)

    def setup(self, trainer, module, stage):
        self.trainer, fsync = trainer, os.fsync

        def mid_save(file):
            if ".ckpt" in os.readlink(f"/proc/self/fd/{file}"):  # noqa: PTH115
                self.reach("save")
            fsync(file)

        os.fsync = mid_save
        module.detector.register_forward_hook(
            lambda *_: self.reach("accumulation" if module.training else "validation")
        )
        self.reach("start-up")

    def on_train_start(self, trainer, module):
        timer = threading.Timer(self.delay, self.reach, ["any"])
        timer.daemon = True
        timer.start()

    def on_train_batch_start(self, trainer, module, step, _):
        if trainer.global_step % 3 == 2:
            self.reach("last batch")


def fit_argv(data, epochs):
    return (
        "fit",
        f"--config={TINY}",
        f"--data.root={data}",
        "--trainer.default_root_dir=run",
        "--trainer.devices=2",
        "--data.num_workers=1",
        f"--trainer.max_epochs={epochs}",
        "--trainer.log_every_n_steps=2",
        "--model.average_decay=0.9",
        "--model.muon=true",
        "--data.mosaic=0.5",
    )


def stop_once(folder, argv, moment, number, target, delay=0.0):
    stop = json.dumps([moment, number, target, delay])
    status, printed = Process(*argv, STOPPER, folder=folder, STOP=stop).finish()
    assert status in (128 + number, -SIGKILL), printed
    last = folder / "run/last.ckpt"
    saved = Checkpoint.read(last).global_step if last.exists() else 0
    if number != SIGKILL:
        assert f"Stopped by {Signals(number).name}" in printed
        assert status == 128 + number
        sent = saved if moment == "start-up" else int((folder / "sent").read_text())
        assert 0 <= saved - sent <= 1 + (moment == "any"), printed
    return saved


def assert_same_run(run, other):
    for name in ("last.ckpt", "best.ckpt"):
        mine, theirs = (Checkpoint.read(folder / name) for folder in (run, other))
        assert (mine.global_step, mine.threshold) == (theirs.global_step, theirs.threshold)
        torch.testing.assert_close(mine.state_dict, theirs.state_dict, rtol=0, atol=0)
    assert read_json(run / "metrics.json") == read_json(other / "metrics.json")
    assert read_log(run) == read_log(other)


def read_log(run):
    # A start that was killed before its first save has left an older log.
    path = max(run.glob("logs/*/metrics.csv"), key=lambda path: (len(str(path)), path))
    rows = csv.DictReader(path.read_text().splitlines())
    return [row | {"seconds_per_step": None} for row in rows]


def trial(count, folder):
    draw = random.Random(0)
    stops = [(m, s, t) for m in MOMENTS for s in SIGNALS for t in TARGETS if (m, t) != ("save", 1)]
    stops = (draw.sample([*stops, ("any", SIGINT, "group")], len(stops) + 1) * count)[:count]
    write_shapes(folder / "data", training=9, held_out=5)
    argv = fit_argv(folder / "data", epochs=count)
    for name in ("unbroken", "broken"):
        (folder / name).mkdir()
    for stop in stops:
        saved = stop_once(folder / "broken", argv, *stop, draw.uniform(0, 1))
        print(stop[0], stop[1].name, stop[2], "saved step", saved, flush=True)
    for name in ("unbroken", "broken"):
        assert Process(*argv, folder=folder / name).finish()[0] == 0
    assert_same_run(folder / "broken/run", folder / "unbroken/run")
    print(f"After {count} stops the weights, scores and log equal those of an uninterrupted run.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trial(int(sys.argv[1]), Path(scratch))
