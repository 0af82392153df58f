"""Several real processes on the CPU."""

import re
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from cauvis_lit.distributed import collectives as ranks
from cauvis_lit.distributed.launch import build_trainer
from cauvis_lit.errors import UserError
from cauvis_lit.training.settings import Settings
from tests.helpers import (
    TINY,
    annotation,
    label_own_detections,
    random_targets,
    read_json,
    scenes,
    weights,
    write_video,
)
from tests.processes import on_ranks
from tests.stops import read_log

STOCK_TRAINER = """
import sys
from lightning import Trainer
from cauvis_lit.training.settings import Settings

settings = Settings([sys.argv[1]], sys.argv[2:])
trainer, module = Trainer(max_epochs=2, accelerator="cpu", devices=2), settings.module()
trainer.fit(module, datamodule=settings.data())
trainer.save_checkpoint("mine.ckpt")
trainer.validate(module, datamodule=settings.data())
assert module.evaluator.metrics["domains"]["foggy"]["images"] == 5
assert [len(batches) for batches in trainer.predict(module, datamodule=settings.data())] == [3, 3]
"""
FABRIC_LOOP = re.search(
    "```python\n(.*?)```", Path(__file__).parents[2].joinpath("docs/slurm.md").read_text(), re.S
)[1]
RECIPE = "--model.lr_drop_epochs=null", "--model.lr_drop_fraction=0.7"


def on_two_ranks(*argv):
    return on_ranks(2, *argv)


@pytest.mark.parametrize(
    ("script", "more"),
    [(STOCK_TRAINER, ["--model.average_decay=0.9"]), (FABRIC_LOOP, [])],
    ids=["a stock Trainer", "the Fabric loop of the docs"],
)
def test_another_loop_reaches_the_weights_of_fit(script, more, data):
    for file in sorted(data.glob("clear/Annotations/clear_train_*"))[4:]:
        file.write_text(annotation())  # So that some ranks have no boxes in a step.
    Path("loop.py").write_text(script)
    on_two_ranks("loop.py", TINY, *RECIPE, *more)
    on_two_ranks("fit", "-c", TINY, *RECIPE, *more)
    theirs, ours = weights(Path("mine.ckpt")), weights(Path("checkpoints/tiny/last.ckpt"))
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)


def test_two_ranks_make_the_updates_of_one_that_accumulates(trained, data):
    """Each epoch's last step has one image, so the second rank has nothing to add to it."""
    on_two_ranks("fit", "-c", TINY, "--data.num_workers=1")
    one, two = weights(trained / "last.ckpt"), weights(Path("checkpoints/tiny/last.ckpt"))
    start = Settings([str(TINY)]).module().detector.state_dict()
    moved = torch.cat([(one[name] - start[name]).flatten() for name in one])
    apart = torch.cat([(one[name] - two[name]).flatten() for name in one])
    assert apart.norm() < 0.02 * moved.norm()
    assert len(two["backbone.adapter.prompts"].unique(dim=0)) == 1


def test_three_ranks_share_a_step_of_two_images(data, cli):
    fit = "fit", "-c", TINY, "--data.batch_size=2", "--trainer.max_steps=3"
    cli(*fit, "--trainer.default_root_dir=one")
    assert "1 of 3 devices will idle" in on_ranks(3, *fit, "--trainer.default_root_dir=three")
    one, three = (float(read_log(Path(run))[0]["loss"]) for run in ("one", "three"))
    assert three == pytest.approx(one, rel=1e-3)


def test_bf16_trains_and_validates_when_a_rank_has_no_boxes(data):
    for file in sorted(data.glob("clear/Annotations/clear_train_*"))[2:]:
        file.write_text(annotation())
    on_two_ranks("fit", "-c", TINY, "--data.batch_size=2", "--trainer.precision=bf16-mixed")
    metrics = read_json(Path("checkpoints/tiny/metrics.json"))
    assert (metrics["run_steps"], metrics["domains"]["foggy"]["images"]) == (10, 5)


def test_one_rank_and_two_give_the_same_metrics_on_an_odd_number_of_images(trained, data, cli):
    label_own_detections(cli, trained / "best.ckpt", data)
    argv = "--ckpt_path", trained / "best.ckpt", "--data.root=data"
    cli("validate", *argv, "--out=one")
    on_two_ranks("validate", *argv, "--out=two")
    one, two = (read_json(Path(name, "metrics.json")) for name in ("one", "two"))
    assert 0 < one["domains"]["clear"]["ap50"] < 1
    assert two["domains"] == one["domains"]


def test_one_rank_and_two_predict_the_same(trained, data, cli):
    write_video("data/foggy/clip.avi", scenes(3))
    argv = ["predict", "--ckpt_path", trained / "best.ckpt", "--source=data/foggy"]
    cli(*argv, "--threshold=0", "--out=one")
    on_two_ranks(*argv, "--threshold=0", "--out=two")
    one, two = (read_json(Path(name, "detections.json")) for name in ("one", "two"))
    for key in ("image", "frame"):
        assert [item.get(key) for item in two] == [item.get(key) for item in one]
    assert [item["score"] for item in two] == pytest.approx([item["score"] for item in one], 1e-4)


def test_one_rank_and_two_are_as_robust(trained, data, cli):
    label_own_detections(cli, trained / "best.ckpt", data)
    argv = "robustness", "--ckpt_path", trained / "best.ckpt", "--data.root=data"
    argv += "--corruptions=impulse_noise", "--severities=1"
    cli(*argv, "--out=one")
    on_two_ranks(*argv, "--out=two", "--data.num_workers=1")
    one, two = (read_json(Path(name, "robustness.json")) for name in ("one", "two"))
    assert one["mpc"]["ap50"] > 0
    assert one == two


def test_only_trainable_weights_cross_the_network(module, tmp_path):
    sent = []

    def count(_, bucket):
        sent.append(bucket.buffer().numel())
        return allreduce_hook(None, bucket)

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, targets = DistributedDataParallel(module), random_targets(2)
        model.register_comm_hook(None, count)
        counts = module.detector.head.count_positives(targets)
        losses = model(torch.rand(1, 3, 48, 48), targets, counts)
        sum(terms.sum() for terms in losses.values()).backward()
    finally:
        distributed.destroy_process_group()
    frozen = {name for name, weight in module.named_parameters() if not weight.requires_grad}
    assert frozen <= model.parameters_to_ignore
    assert sum(sent) == sum(p.numel() for p in module.parameters() if p.requires_grad)


@pytest.mark.parametrize(("rank", "turn"), [(0, 0), (1, None), (2, 1), (3, None)])
def test_the_first_rank_downloads_first_and_then_one_on_each_node(rank, turn, monkeypatch):
    events = []
    monkeypatch.setattr(ranks, "_rank", lambda: rank)
    monkeypatch.setattr(ranks, "from_each_rank", lambda _: events.append("meet") or list("aabb"))
    ranks.fill_cache(lambda: events.append("fetch"))
    expected = ["meet"] * 3
    if turn is not None:
        expected.insert(1 + turn, "fetch")
    assert events == expected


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
