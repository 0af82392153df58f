from pathlib import Path

import pytest

from cauvis_lit.evaluation.metrics import METRICS
from cauvis_lit.visualization.report.charts import training_charts
from cauvis_lit.visualization.report.history import read_history

LOG = "day/ap50,loss,step\n,9.5,750\n,8.25,1000\n0.5,,1000\n,7.5,1250\n"
CLEAN = {"loss": {750: 9.5, 1000: 8.25, 1250: 7.5}, "day/ap50": {1000: 0.5}}


def read(text, version=0):
    path = Path(f"logs/version_{version}/metrics.csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_history(Path())


@pytest.mark.parametrize(
    "text", [LOG, "\ufeff" + LOG.replace("\n", "\r\n"), LOG + "nan,inf,1300\n"]
)
def test_a_log_gives_its_curves(text):
    assert read(text) == (CLEAN, "")


def test_a_cut_anywhere_gives_only_true_points():
    for end in range(len(LOG)):
        history, _ = read(LOG[:end])
        assert all(values.items() <= CLEAN[name].items() for name, values in history.items())


@pytest.mark.parametrize(
    "text",
    [LOG.replace("9.5", "#VALUE!"), LOG.replace(",", ";"), LOG + "x" * 200_000 + "\n"],
    ids=["word", "semicolons", "long"],
)
def test_a_damaged_log_is_named(text):
    assert read(text)[1].startswith("logs/version_0/metrics.csv is damaged")


def test_the_logs_of_earlier_runs_are_left_out():
    read("loss,step\n1,1000\n", version=10)
    read("loss,step\n2,1000\n3,1250\n", version=2)
    assert read(LOG)[0]["loss"] == {1000: 1}


@pytest.mark.parametrize("source", ["day", "best"])
def test_final_scores_are_not_drawn_as_a_curve(source):
    history, _ = read(f"best/{source}/ap50,{source}/ap50,step\n0.25,,8\n,1,4\n")
    [chart] = training_charts(history, 8, METRICS)
    [line] = chart.lines
    assert (line.name, line.x.tolist(), line.y.tolist(), chart.mark) == ("ap50", [0.5], [1], 1)


def test_a_long_log_is_averaged_to_few_points():
    [chart] = training_charts({"loss": {step: 1 + step % 2 for step in range(10_000)}}, 0, METRICS)
    [line] = chart.lines
    assert len(line.y) == 250
    assert line.y * float(chart.ticks[1][1]) == pytest.approx(1.5)
