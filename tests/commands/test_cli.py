import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from cauvis_lit.cli import _HELP, main
from cauvis_lit.training.config_files import flatten
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, in_new_process, read_json
from tests.processes import on_ranks


@pytest.mark.parametrize("argv", [["--help"], ["fit", "--help"]])
def test_help_imports_nothing_heavy(argv):
    command = [sys.executable, "-X", "importtime", "-m", "cauvis_lit", *argv]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: cauvis-lit" in result.stdout
    assert "torch" not in result.stderr


def test_help_lists_only_keys_that_exist():
    listed = set(re.findall(r"--([\w.]+)", "".join(_HELP.values())))
    assert listed - flatten(Settings(["custom_small"]).values).keys() == {
        "config",
        "data.domains.NAME",
    }


@pytest.mark.parametrize(
    ("argv", "parts"),
    [
        (["fit", "--data.help"], ["--data.mosaic 0.75", "--data.transforms []", "albumentations"]),
        (["predict", "--model.help"], ["--model.optimizer null", "See --model.head.help"]),
        (["fit", "-c", TINY, "--model.head.help"], ["DINO", "--model.head.queries 12"]),
        (["fit", "--model.loss.focal.help"], ["--model.loss.focal.gamma 2.0"]),
        (["fit", "--trainer.help"], ["--trainer.max_epochs 12", "number of epochs"]),
    ],
)
def test_a_groups_help_has_its_values_and_descriptions(argv, parts, cli):
    printed = cli(*argv).out
    assert [part for part in parts if part not in printed] == []


@pytest.mark.parametrize(
    ("option", "meant"),
    [
        ("--max_epochs", "--trainer.max_epochs"),
        ("--modle.lr", "--model.lr"),
        ("--confg", "--config"),
    ],
)
def test_an_unknown_option_gets_a_suggestion(option, meant, capsys):
    with pytest.raises(SystemExit):
        main(["fit", option, "3"])
    assert f"did you mean {meant}?" in capsys.readouterr().err


def test_printing_a_configs_settings_reads_no_data(cli, monkeypatch, tmp_path):
    monkeypatch.delattr(Settings, "data")
    printed = cli("fit", "-c", "custom_small", "--data.root", tmp_path, "--print_config").out
    assert "classes: null" in printed


def test_a_command_that_imports_torch_ends_without_a_word_on_standard_error():
    command = [sys.executable, "-m", "cauvis_lit", "fit", "-c", TINY, "--print_config"]
    assert not subprocess.run(command, capture_output=True, check=True).stderr


def test_the_model_does_not_import_lightning():
    code = "import sys, cauvis_lit.detector, cauvis_lit.loss; print('lightning' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_benchmark_prints_json_alone():
    argv = "benchmark", "-c", TINY, "--batch_size=3", "--devices=2", "--steps=1", "--json"
    result = json.loads(in_new_process(*argv).stdout)
    assert min(result[key] for key in ("train_s", "infer_s", "peak_gib")) > 0
    assert (result["batch_size"], result["devices"], result["precision"]) == (3, 2, "32-true")


def test_the_demo_learns_scores_and_draws(cli):
    """With a random ViT, so that it needs no download."""
    vit = "--model.backbone.name=test_vit", "--model.backbone.pretrained=false"
    printed = cli("demo", *vit, "--model.backbone.taps=[0, 1, 2]", "--trainer.max_epochs=3")
    assert "mean_unseen" in printed.out
    [metrics] = Path().rglob("metrics.json")
    assert read_json(metrics)["domains"]["clear"]["ap50"] > 0.2
    assert len(list(Path("cauvis-demo/detections").glob("*.jpg"))) == 8


def test_the_demo_draws_after_training_on_two_ranks_in_bf16(shapes):
    vit = "--model.backbone.name=test_vit", "--model.backbone.pretrained=false"
    short = "--trainer.max_steps=1", "--trainer.limit_val_batches=1", "--data.image_size=64"
    shutil.copytree(shapes, "cauvis-demo/data")
    on_ranks(2, "demo", *vit, "--model.backbone.taps=[0, 1, 2]", *short, "--trainer.precision=bf16")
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
