import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from tests.helpers import TINY, in_new_process, read_json


@pytest.mark.parametrize("words", [["--help"], ["fit", "--help"]])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "cauvis_lit", *words]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: cauvis-lit" in result.stdout
    assert "torch" not in result.stderr


def test_the_model_does_not_import_lightning():
    code = "import sys, cauvis_lit.detector, cauvis_lit.loss; print('lightning' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_benchmark_prints_json_alone():
    result = in_new_process("benchmark", "-c", TINY, "--batch_size=3", "--devices=2", "--json")
    figures = json.loads(result.stdout)
    assert min(figures[key] for key in ("train_s", "infer_s", "peak_gib")) > 0
    assert (figures["batch_size"], figures["devices"], figures["precision"]) == (3, 2, "32-true")


def test_the_demo_learns_scores_and_draws(cli):
    """With a random ViT, so that it needs no download."""
    vit = "--model.backbone.name=test_vit", "--model.backbone.pretrained=false"
    printed = cli("demo", *vit, "--model.backbone.taps=[0, 1, 2]", "--trainer.max_epochs=3")
    assert "mean_unseen" in printed.out
    [metrics] = Path().rglob("metrics.json")
    assert read_json(metrics)["domains"]["clear"]["ap50"] > 0.2
    assert len(list(Path("cauvis-demo/detections").glob("*.jpg"))) == 8


def test_the_demo_draws_after_training_on_two_ranks_in_bf16():
    vit = "--model.backbone.name=test_vit", "--model.backbone.pretrained=false"
    hardware = "--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.precision=bf16-mixed"
    short = "--model.backbone.taps=[0, 1, 2]", "--trainer.max_steps=1"
    result = in_new_process("demo", *vit, *hardware, *short)
    assert result.returncode == 0, result.stderr
    assert Path("cauvis-demo/detections/detections.json").exists()


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (RuntimeError("CUDA error\nTry this."), "RuntimeError: CUDA error\nTry this.\nAdd --debug"),
        (torch.OutOfMemoryError("No memory."), "No memory.\nThe GPU's memory is full. Try --speed"),
    ],
)
def test_a_librarys_error_is_given_whole_and_its_traceback_on_request(
    error, advice, cli, monkeypatch
):
    monkeypatch.setattr("cauvis_lit.commands.check.run", Mock(side_effect=error))
    assert "Traceback" not in cli("check", error=advice).err
    for argv in (["check", "--debug"], ["--debug", "check"]):
        assert "Traceback" in cli(*argv, error=str(error)).err
