"""The examples of docs/python.md, with a tiny model."""

import re
import shlex
from pathlib import Path

import pytest

from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import as_yaml, read_config
from tests.data.exports import export
from tests.helpers import TINY

PAGE = Path(__file__).parent.parent.joinpath("docs/python.md").read_text()
BLOCKS = re.findall(r"```(\w+)\n(?:# (\S+)\n)?(.*?)```", PAGE, re.S)


@pytest.fixture(autouse=True)
def _users_folder(_isolated, monkeypatch):
    export("voc", "my_data", all={f"m{n}": [("cat", n, 2, 40, 30)] for n in range(5)})
    config = read_config(TINY)
    config["data"] |= {"reader": "AnyFormat", "classes": None}
    Path("custom_small").write_text(as_yaml(config))  # A file wins over a packaged config.
    for _, name, text in BLOCKS:
        if name:
            Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_the_python_examples_run():
    names = {}
    exec("".join(text for kind, name, text in BLOCKS if kind == "python" and not name), names)
    assert names["trainer"].global_step == 3
    assert names["first"]["boxes"].shape == (12, 4)
    assert names["result"].metrics["run_steps"] == 1


def test_the_commands_run(cli):
    for command in (text for kind, _, text in BLOCKS if kind == "sh"):
        cli(*shlex.split(command.replace("\\\n", "").partition("cauvis-lit")[2]))
    runs = {"recipe": "my_transforms.Darken", "custom_small": "albumentations.Affine"}
    for run, last in runs.items():
        checkpoint = Checkpoint.read(Path("checkpoints", run, "last.ckpt"))
        assert checkpoint.settings["data"]["transforms"][-1]["class_path"] == last
        assert "momentum_buffer" in checkpoint.training["optimizer"]["state"][0]
