import atexit
import gc
import os
import shutil
from types import SimpleNamespace

import hypothesis
import pytest
import torch

from cauvis_lit.cli import main
from cauvis_lit.data.synthetic import write_shapes
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY

torch.set_num_threads(1)  # Two test processes run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Searching the libraries for garbage would take much of each export's time.
    atexit.register(gc.unfreeze)  # Or Triton would list its objects as leaks.
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a GPU, and `pytest -m gpu`")
    if item.get_closest_marker("compiles") and not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own folder, seed and environment."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """9 training images, so the last step of an epoch is short, and 5 in each domain."""
    root = tmp_path_factory.mktemp("shapes")
    write_shapes(root, training=9, held_out=5)
    return root


@pytest.fixture
def data(shapes, tmp_path):
    """A copy where `tiny.yaml` looks for it."""
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """The folder of a finished run."""
    run = tmp_path_factory.mktemp("trained")
    words = ["fit", "-c", TINY, "--data.root", shapes, "--trainer.default_root_dir", run]
    assert main([str(word) for word in words]) == 0
    return run


@pytest.fixture
def module():
    return Settings([str(TINY)]).module()


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed or, given `error`, fail with a short message of it."""

    def run(*words, error=None, status=0):
        capsys.readouterr()
        result = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert result == (status if error is None else 1), printed.err
        if error is not None:
            message = printed.err[printed.err.index("error: ") :]
            assert error in message
            assert len(message.splitlines()) <= 4
        return SimpleNamespace(out=printed.out, err=printed.err)

    return run
