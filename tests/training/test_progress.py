import io
import re

from rich.console import Console

from cauvis_lit.training.callbacks import progress
from tests.helpers import TINY

FIT = "fit", "-c", TINY, "--trainer.limit_val_batches=1"


def test_a_log_file_gets_the_time_left_after_one_step_and_then_every_25_seconds(
    data, cli, monkeypatch
):
    class Clock:
        """Each step takes 10 seconds."""

        now = 0.0
        monotonic = staticmethod(lambda: Clock.now)

    def advance(*_):
        Clock.now += 10

    monkeypatch.setattr(progress, "time", Clock)
    monkeypatch.setattr(progress.RunProgress, "on_train_batch_start", advance)
    lines = re.findall(r"step (\d)/6 .*10.00 s/step  (\S+) left$", cli(*FIT).err, re.M)
    assert lines == [("1", "0:00:50"), ("4", "0:00:20")]


def test_a_terminal_gets_a_bar_with_the_time_left_from_the_first_step(data, cli, monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=80)
    monkeypatch.setattr(progress, "err", terminal)
    cli(*FIT, "--trainer.max_steps=2")
    shown = terminal.file.getvalue()
    assert re.search(r"━.*epoch 1  step 1/2 .* left", shown)
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # The cursor is shown again.
