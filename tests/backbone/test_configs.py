"""The paper's configs, the ablations, and the manual's example of a new adapter."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from cauvis_lit.training.config_files import flatten
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, read_json, weights

ADAPTER = "model.backbone.adapter"
MANUAL = Path(__file__).parents[2] / "docs/method.md"


def changes(before, after):
    before, after = (flatten(Settings(configs).as_dict()) for configs in (before, after))
    return {key: value for key, value in after.items() if before.get(key, "not set") != value}


@pytest.mark.parametrize(
    ("argv", "warning"),
    [
        (["svd=soft"], "set prompt_std"),
        (["filter=low_2d"], "gets a constant"),
        (["svd=top_k", "prompt_std=1"], "set svd_k under prompts"),
    ],
)
def test_a_setting_without_effect_is_named(argv, warning, data, cli):
    argv = [f"--{ADAPTER}.{word}" for word in argv]
    assert warning in cli("fit", "-c", TINY, *argv, "--trainer.max_steps=1").err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("no_adapter", {ADAPTER: None}),
        ("no_prompts", {f"{ADAPTER}.prompts": 0}),
        ("no_fourier", {f"{ADAPTER}.fourier_branch": False}),
        ("prompt_count", {f"{ADAPTER}.prompts": 25}),
    ],
)
def test_an_ablation_changes_one_setting(name, expected):
    assert changes(["sdgod_paper"], ["sdgod_paper", f"ablation_{name}"]) == expected


def assert_resumes_exactly(cli, argv, run):
    cli(*argv, "--trainer.max_epochs=1")
    first = weights(run / "last.ckpt")
    assert "Resuming" in cli(*argv).err
    cli(*argv, "--trainer.default_root_dir=unbroken")
    last = weights(run / "last.ckpt")
    torch.testing.assert_close(last, weights(Path("unbroken/last.ckpt")), rtol=0, atol=0)
    adapter = [name for name in last if ".adapter." in name]
    assert adapter
    assert not any(torch.equal(first[name], last[name]) for name in adapter)


def test_the_papers_adapter_trains_and_resumes_in_bf16(data, cli):
    argv = "fit", "-c", "mini_sdgod_paper", "-c", TINY, f"--{ADAPTER}.svd_k=2"
    assert_resumes_exactly(cli, [*argv, "--trainer.precision=bf16"], Path("checkpoints/tiny"))


def test_the_manuals_new_adapter_trains_resumes_and_predicts(data, cli, tmp_path, monkeypatch):
    section = MANUAL.read_text().partition("## A new adapter")[2]
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", section, re.S))
    for text in (blocks["python"], blocks["yaml"]):
        Path(text.split()[1]).write_text(text)  # Its first line names the file.
    export, fit, predict = (shlex.split(line, comments=True) for line in blocks["sh"].splitlines())
    assert export == ["export", "PYTHONPATH=."]
    monkeypatch.syspath_prepend(tmp_path)

    fit = [TINY if word == "mini" else word for word in fit[1:]]
    assert_resumes_exactly(cli, fit, Path("checkpoints/bottleneck"))
    Path("photos").symlink_to(data / "foggy/JPEGImages")
    cli(*predict[1:], "--threshold=0")
    assert len({item["image"] for item in read_json(Path("found/detections.json"))}) == 5
