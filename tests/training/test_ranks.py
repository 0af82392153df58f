"""Two real processes on the CPU."""

from pathlib import Path

import pytest
import torch

from cauvis_lit.errors import UserError
from cauvis_lit.training.hardware import build_trainer
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, annotation, in_new_process, read_json, weights


def on_two_ranks(*words):
    result = in_new_process(*words, "--trainer.devices=2", "--trainer.accelerator=cpu")
    assert result.returncode == 0, result.stderr
    return result


def test_two_ranks_make_the_updates_of_one_that_accumulates(trained, data):
    """Each epoch's last step has one image, so the second rank has nothing to add to it."""
    on_two_ranks("fit", "-c", TINY, "--data.num_workers=1")
    one, two = weights(trained / "last.ckpt"), weights(Path("checkpoints/tiny/last.ckpt"))
    start = Settings([str(TINY)]).module().detector.state_dict()
    moved = torch.cat([(one[name] - start[name]).flatten() for name in one])
    apart = torch.cat([(one[name] - two[name]).flatten() for name in one])
    assert apart.norm() < 0.02 * moved.norm()
    assert len(two["backbone.adapter.prompts"].unique(dim=0)) == 1


def test_bf16_trains_and_validates_when_a_rank_has_no_boxes(data):
    for file in sorted(data.glob("clear/Annotations/clear_train_*"))[2:]:
        file.write_text(annotation())
    on_two_ranks("fit", "-c", TINY, "--data.batch_size=2", "--trainer.precision=bf16-mixed")
    metrics = read_json(Path("checkpoints/tiny/metrics.json"))
    assert (metrics["run_steps"], metrics["domains"]["foggy"]["images"]) == (10, 5)


def test_one_rank_and_two_give_the_same_figures_on_an_odd_number_of_images(trained, data, cli):
    # The barely trained model finds no true box, so some of its own detections become the truth.
    words = "--ckpt_path", trained / "best.ckpt", "--data.root=data"
    cli("predict", *words, "--source=data/clear/JPEGImages", "--out=found", "--threshold=0")
    found = read_json(Path("found/detections.json"))
    for number, file in enumerate(sorted(data.glob("clear/Annotations/*test*"))):
        mine = [item for item in found if item["image"] == f"{file.stem}.jpg"][number::7]
        file.write_text(annotation(*((item["label"], *item["box"]) for item in mine)))
    cli("validate", *words, "--out=one")
    on_two_ranks("validate", *words, "--out=two")
    one, two = (read_json(Path(name, "metrics.json")) for name in ("one", "two"))
    assert 0 < one["domains"]["clear"]["ap50"] < 1
    assert two["domains"] == one["domains"]


def test_one_rank_and_two_predict_the_same(trained, shapes, cli):
    words = ["predict", "--ckpt_path", trained / "best.ckpt", "--source", shapes / "foggy"]
    cli(*words, "--threshold=0", "--out=one")
    on_two_ranks(*words, "--threshold=0", "--out=two")
    one, two = (read_json(Path(name, "detections.json")) for name in ("one", "two"))
    assert [item["image"] for item in two] == [item["image"] for item in one]
    assert [item["score"] for item in two] == pytest.approx([item["score"] for item in one], 1e-4)


def test_under_slurm_the_tasks_match_the_devices_or_one_task_starts_the_ranks(monkeypatch):
    options = Settings([str(TINY)], ["--trainer.devices=2"]).trainer_arguments()
    for name, value in {
        "NTASKS": 1,
        "JOB_NAME": "job",
        "PROCID": 0,
        "LOCALID": 0,
        "NODEID": 0,
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert not build_trainer(options, []).strategy.cluster_environment.creates_processes_externally

    for name in ("NTASKS", "NTASKS_PER_NODE", "STEP_NUM_TASKS"):
        monkeypatch.setenv(f"SLURM_{name}", "4")
    with pytest.raises(UserError, match="srun started 4 tasks for 2 device"):
        build_trainer(options, [])
