import shutil
from pathlib import Path

from tests.helpers import TINY, read_json


def test_it_gives_the_runs_figures_without_a_training_split(trained, data, cli):
    (data / "clear/ImageSets/Main/train.txt").unlink()
    run = shutil.copytree(trained, Path("checkpoints/tiny"))
    assert "mean_unseen" in cli("validate", "--data.root=data").out
    figures = read_json(run / "validate-best/metrics.json")
    assert figures["domains"] == read_json(run / "metrics.json")["domains"]


def test_without_a_path_it_takes_the_configs_run_or_lists_the_runs(trained, data, cli):
    cli("validate", error="checkpoints holds no runs")
    for name in ("tiny", "other"):
        shutil.copytree(trained, Path("checkpoints", name))
    cli("validate", error="checkpoints/other/best.ckpt\n  checkpoints/tiny/best.ckpt")
    assert "checkpoints/tiny/best.ckpt" in cli("validate", "--config", TINY, "--out=scores").out
    assert Path("scores/metrics.json").exists()
