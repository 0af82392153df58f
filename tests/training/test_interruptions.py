"""Real signals to real ranks and their loader workers."""

from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest

from cauvis_lit.training.checkpoint import Checkpoint
from tests.processes import Process, on_ranks, start_ranks
from tests.stops import STOPPER, assert_same_run, fit_argv, stop_once

HERE = Path()


@pytest.fixture(scope="module")
def argv(shapes):
    return fit_argv(shapes, epochs=3)


@pytest.fixture(scope="module")
def uninterrupted(argv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    on_ranks(2, *argv, folder=folder)
    return folder / "run"


def test_a_run_that_is_stopped_in_all_ways_resumes_bit_exactly(argv, uninterrupted):
    assert stop_once(HERE, argv, "accumulation", SIGUSR1, 1) == 1
    assert stop_once(HERE, argv, "validation", SIGTERM, "group") == 3
    assert stop_once(HERE, argv, "save", SIGKILL, 0) == 3
    assert stop_once(HERE, argv, "last batch", SIGKILL, 1) == 3
    on_ranks(2, *argv)
    assert_same_run(Path("run"), uninterrupted)


def test_two_nodes_train_together_and_resume(argv, uninterrupted):
    def on_two_nodes(*more, **environment):
        more += "--trainer.devices=1", "--trainer.num_nodes=2"
        nodes = start_ranks(2, *argv, *more, rank_variable="NODE_RANK", **environment)
        return [node.finish()[0] for node in nodes]

    assert on_two_nodes(STOPPER, STOP=f'["last batch", {SIGTERM:d}, 1, 0]') == [143, 143]
    assert on_two_nodes() == [0, 0]
    assert_same_run(Path("run"), uninterrupted)


def test_ctrl_c_saves_even_if_it_has_closed_the_output_pipe(argv):
    stop = f'["last batch", {SIGINT:d}, "group", 0]'
    process = Process(*argv, "--trainer.devices=1", STOPPER, STOP=stop)
    process.output.close()
    assert process.finish()[0] == 130
    assert Checkpoint.read(Path("run/last.ckpt")).global_step == 3


def test_a_signal_during_start_up_ends_the_process_at_once(argv):
    assert stop_once(HERE, (*argv, "--trainer.devices=1"), "start-up", SIGINT, "group") == 0
