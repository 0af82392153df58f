import ctypes
import json
import os
import time

import pytest
import torch

from cauvis_lit.commands import doctor
from cauvis_lit.doctor import comparisons, isolation
from cauvis_lit.errors import UserError
from cauvis_lit.layers.sampling import cpu
from tests.helpers import TINY

CPU = torch.device("cpu")


def without_a_compiler(*arguments):
    """A check's process has the fork server's environment, so it must change its own."""
    os.environ["CXX"] = "no-such-compiler"
    return comparisons.option(*arguments)


def test_it_checks_and_times_this_machine(cli, monkeypatch):
    monkeypatch.setattr(doctor.comparisons, "option", without_a_compiler)
    monkeypatch.setitem(doctor._SECONDS, "cpu", 400)
    report = json.loads(cli("doctor", "-c", TINY, "--json").out)
    passed = {name for name, check in report["checks"].items() if check["status"] == "pass"}
    assert passed >= {"devices", "sampling", "vit_block", "run", "time_default", "time_kernels"}
    assert report["checks"].keys() - passed >= {"cuda_graphs", "distributed", "time_compile"}
    assert report["checks"]["time_kernels"]["kernels"] is False
    assert (report["versions"]["torch"][0], report["precision"]) == ("2", "32-true")


@pytest.mark.parametrize(
    ("function", "argument", "detail"),
    [
        (ctypes.string_at, 0, "ended with -11"),
        (time.sleep, 60, "no result within"),
        (os.stat, "nothing", "FileNotFoundError"),
    ],
)
def test_a_crash_a_hang_and_an_error_are_results(function, argument, detail):
    result = isolation.isolated(function, argument, seconds=0.5 if argument == 60 else 60)
    assert (result["status"], detail in result["detail"]) == ("fail", True)


def test_a_failure_hides_no_other_result_and_the_fastest_flags_are_named(cli, monkeypatch):
    rates = {"kernels=false": 13, "compile=true": 15, "checkpoint_activations=true": 99}

    def isolated(function, *arguments, seconds):
        result = {"status": "pass", "detail": "", "cards": [], "precision": "32-true"}
        if arguments[0] == "checkpoint_activations":
            return {"status": "fail", "detail": "it differs"}
        if function.__name__ == "benchmark":
            gains = [rate - 10 for flag, rate in rates.items() if f"--speed.{flag}" in arguments[1]]
            result["train_images_per_s"] = 10 + sum(gains)
        return result | {"device": "cpu", "count": 1}

    monkeypatch.setattr(doctor, "isolated", isolated)
    report = json.loads(cli("doctor", "--json", error="failed: checkpoint_activations").out)
    assert report["checks"]["time_checkpoint_activations"]["status"] == "skipped"
    assert report["flags"] == ["--speed.kernels=false", "--speed.compile=true"]


def test_a_slow_machine_skips_timings_but_no_check(cli, monkeypatch):
    passed = {"status": "pass", "detail": "", "cards": [], "precision": "32-true"}
    monkeypatch.setattr(doctor, "isolated", lambda *_, **__: passed | {"device": "cpu", "count": 1})
    monkeypatch.setitem(doctor._SECONDS, "cpu", 0)
    checks = json.loads(cli("doctor", "--json").out)["checks"]
    skipped = {name for name, check in checks.items() if check["status"] == "skipped"}
    assert skipped == {name for name in checks if name.startswith(("time_", "compile"))}


def test_a_wrong_gradient_of_the_kernel_is_found(monkeypatch):
    backward = cpu.backward
    monkeypatch.setattr(cpu, "backward", lambda grad, *rest: backward(1.01 * grad, *rest))
    with pytest.raises(UserError, match="differs from the plain form"):
        comparisons.sampling(CPU, "32-true")
