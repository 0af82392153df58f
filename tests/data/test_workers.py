import os
import time

import torch

from cauvis_lit.data.loaders import make_loader


def test_a_worker_that_hangs_in_its_fork_is_replaced(monkeypatch):
    children, fork = [], os.fork

    def first_hangs():
        if not (pid := fork()) and not children:
            time.sleep(60)
        children.append(pid)
        return pid

    monkeypatch.setattr(os, "fork", first_hangs)
    monkeypatch.setattr("cauvis_lit.data.fork._TIMEOUT_SECONDS", 1.0)
    assert list(make_loader("abc", [2, 0], 1, torch.device("cpu"))) == ["c", "a"]
    assert len(children) >= 2
