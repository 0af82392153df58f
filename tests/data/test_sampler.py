import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cauvis_lit.data.loaders import default_workers
from cauvis_lit.data.sampler import Share, StepPlan, deal_batches, idle_devices, share_of
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, annotation


def steps_of(images, epoch, batch, most, ranks):
    plans = [StepPlan(images, 0, batch, most, rank, ranks).epoch(epoch) for rank in range(ranks)]
    shares = list(zip(*plans, strict=True))
    assert all(0 < len(item) <= most for step in shares for s in step for item in s.batches)
    return [[i for s in step if not s.idle for item in s.batches for i in item] for step in shares]


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 12), st.integers(1, 3))
def test_an_epoch_has_each_image_once_in_steps_that_ignore_the_devices(images, ranks, batch, most):
    steps = steps_of(images, 0, batch, most, ranks)
    assert sorted(index for step in steps for index in step) == list(range(images))
    assert steps == steps_of(images, 0, batch, 1, ranks=1)


@pytest.mark.parametrize(
    ("ranks", "shares", "remark"),
    [
        (3, [3, 3, 2], "1 of 3 devices take 2 of a step's images"),
        (6, [2, 2, 1, 1, 1, 1], "--data.batch_size 12 would keep all busy"),
        (8, [1] * 8, None),
        (9, [1] * 8 + [0], "1 of 9 devices will idle"),
    ],
)
def test_a_step_of_eight_is_shared_as_evenly_as_it_can_be(ranks, shares, remark):
    assert [len(range(8)[share_of(8, rank, ranks)]) for rank in range(ranks)] == shares
    assert remark in idle_devices(8, ranks) if remark else idle_devices(8, ranks) is None


def test_each_epoch_has_its_own_order():
    assert steps_of(30, 0, 30, 1, 1) != steps_of(30, 1, 30, 1, 1)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 8))
def test_all_ranks_validate_equally_many_of_the_same_batches(images, size, ranks):
    dealt = [deal_batches(images, size, rank, ranks) for rank in range(ranks)]
    alone = deal_batches(images, size, 0, 1)
    assert {len(batches) for batches in dealt} == {math.ceil(len(alone) / ranks)}
    assert {tuple(b) for batches in dealt for b in batches} == set(map(tuple, alone))


def test_training_leaves_difficult_boxes_out_and_flips_anew_each_epoch(data):
    text = annotation(("disc", 1, 1, 50, 50), ("square", 1, 1, 50, 50, "<difficult>1</difficult>"))
    (data / "clear/Annotations/clear_train_000.xml").write_text(text)
    steps = Settings([str(TINY)]).data().training_steps()
    batches = [steps[Share([[0]], epoch, False)].batches[0] for epoch in range(12)]
    assert all(batch.targets.counts == [1] for batch in batches)
    assert len({batch.targets.boxes[0, 0, 0].item() for batch in batches}) == 2
    assert len({batch.seed for batch in batches}) == 12


def test_workers_suit_the_machine(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(40), raising=False)
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    assert [default_workers(gpu, ranks) for ranks in (1, 8, 40)] == [8, 4, 1]
    assert [default_workers(cpu, ranks) for ranks in (1, 20)] == [2, 0]
