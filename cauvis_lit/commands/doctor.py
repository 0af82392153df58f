"""`doctor`: check that this machine trains correctly, and find its fastest settings."""

import json
import math
import os
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from cauvis_lit.doctor import comparisons, machine, runs
from cauvis_lit.doctor.isolation import Result, isolated
from cauvis_lit.errors import UserError
from cauvis_lit.training.settings import Settings
from cauvis_lit.utils.console import err, out

_SECONDS = {"cpu": 100, "gpu": 450}  # Timings and compiling that do not fit in are skipped.
_CHECK_SECONDS = 150  # A check that takes longer has hung. Several ranks get three times as long.
_GAIN = 1.05  # A smaller one may be noise.
_ON_GPU_ONLY = "cuda_graphs", "tf32"


def run(arguments: Namespace, overrides: list[str]) -> None:
    os.environ.pop("SLURM_STEP_NUM_TASKS", None)  # Under srun, each task checks what it sees.
    configs = arguments.config or ["custom_small"]
    doctor = _Doctor(Settings(configs, overrides), (err if arguments.json else out).print)
    doctor.run_checks([*(f"--config={config}" for config in configs), *overrides])
    if arguments.json:
        out.print(json.dumps(doctor.report))
    if failed := [name for name, check in doctor.checks.items() if check["status"] == "fail"]:
        raise UserError(f"these checks failed: {', '.join(failed)}")


class _Doctor:
    def __init__(self, settings: Settings, print: Callable[[str], None]) -> None:
        self.settings, self.print, self.start = settings, print, time.monotonic()
        self.speed, self.deadline, self.checks = settings.speed(), math.inf, dict[str, Result]()
        self.report: dict[str, Any] = {"versions": machine.versions(), "checks": self.checks}

    def run_checks(self, config: list[str]) -> None:
        self.print(
            ", ".join(f"{name} {number}" for name, number in self.report["versions"].items())
        )
        trainer = self.settings.trainer_arguments()
        asked = [
            f"--trainer.{key}={trainer[key]}"
            for key in ("accelerator", "devices", "precision")
            if trainer[key] is not None
        ]
        found = self.check("devices", machine.devices, asked)
        if found["status"] != "pass":
            return
        for card in found["cards"]:
            self.print("GPU {index}: {name}, sm_{sm}, {free_gib} of {gib} GiB free".format(**card))
        device, precision, ranks = torch.device(found["device"]), found["precision"], found["count"]
        self.report |= {"cards": found["cards"], "precision": precision}
        self.deadline = self.start + _SECONDS["cpu" if device.type == "cpu" else "gpu"]

        for name in ("sampling", "vit_block", "encoder_chunks", "against_cpu"):
            self.check(name, getattr(comparisons, name), device, precision)
        for name in ("checkpoint_activations", *_ON_GPU_ONLY):
            self.check(name, comparisons.option, name, device, precision)
        on_all = [
            *asked,
            f"--trainer.accelerator={device.type}",
            f"--trainer.precision={precision}",
        ]
        on_one = [*on_all, f"--trainer.devices={1 if device.index is None else [device.index]}"]
        self.check("run", runs.train_and_resume, on_one, 1)
        self.check("distributed", runs.distributed, on_all, ranks, limit=3 * _CHECK_SECONDS)
        self.check("rank_failure", runs.rank_failure, on_all, ranks)
        share = math.ceil(self.settings.data().batch_size / ranks)  # No pass is larger than this.
        self.time_options([*config, *on_one, f"--data.batch_size={share}"], device, precision)

    def time_options(self, flags: list[str], device: torch.device, precision: str) -> None:
        """Time each option against the config's own settings, and then the winners together."""
        on_gpu = device.type == "cuda"
        flags = [*flags, f"--steps={10 if on_gpu else 2}", "--trainer.num_nodes=1"]
        rates = {"": self.rate("time_default", flags)}
        default = rates[""] or math.inf
        quick = "checkpoint_activations", "kernels", *(_ON_GPU_ONLY if on_gpu else ())
        for name in quick:
            self.time_option(name, flags, rates)
        winners = [flag for flag in rates if rates[flag] > _GAIN * default]
        if "--speed.cuda_graphs=true" in winners:  # They exclude each other.
            winners = [flag for flag in winners if "checkpoint_activations" not in flag]
        if len(winners) > 1:
            rates[" ".join(winners)] = self.rate("time_together", [*flags, *winners])
        # Compiling takes the longest by far, so it comes last, and on top of the best so far.
        self.record(
            "compile", self.before_deadline(comparisons.option, "compile", device, precision)
        )
        self.time_option("compile", flags, rates, _fastest(rates, default).split())
        best = _fastest(rates, default)
        self.report["flags"] = best.split()
        if best:
            self.print(f"Fastest: {best}, at {rates[best] / default:.2f} times the config's rate.")
        elif rates[""]:
            self.print("No option that was timed beats the config's own settings.")

    def reason_to_skip(self, name: str) -> str | None:
        """Why this option cannot be timed, if it cannot."""
        if self.checks["time_default"]["status"] == "skipped":
            return "there was no time left for it"
        if self.checks.get(name, {"status": "pass"})["status"] != "pass":
            return "its check has not passed"
        if name in ("compile", "cuda_graphs") and self.settings.data().pipeline.longest_side:
            return "it needs images of one size"
        other = {"cuda_graphs": "checkpoint_activations", "checkpoint_activations": "cuda_graphs"}
        if name in other and getattr(self.speed, other[name]):
            return f"it cannot be combined with speed.{other[name]}"
        return None

    def time_option(
        self, name: str, flags: list[str], rates: dict[str, float], others: Sequence[str] = ()
    ) -> None:
        changed = [*others, f"--speed.{name}={json.dumps(not getattr(self.speed, name))}"]
        if problem := self.reason_to_skip(name):
            self.record(f"time_{name}", {"status": "skipped", "detail": problem})
        else:
            rates[" ".join(changed)] = self.rate(f"time_{name}", [*flags, *changed])

    def rate(self, name: str, flags: list[str]) -> float:
        result = self.before_deadline(machine.benchmark, Path.cwd(), flags)
        if result["status"] == "fail" and name != "time_default":
            # The option has passed its check, so it does not suit this config or this memory.
            message = result.pop("output", "").rpartition("error: ")[2].strip()
            result |= {"status": "skipped", "detail": message or result["detail"]}
        return self.record(name, result).get("train_images_per_s", 0.0)

    def check(
        self,
        name: str,
        function: Callable[..., Result],
        *arguments: object,
        limit: float = _CHECK_SECONDS,
    ) -> Result:
        """Run a check, even after the deadline. It fails if it hangs."""
        return self.record(name, isolated(function, *arguments, seconds=limit))

    def before_deadline(self, function: Callable[..., Result], *arguments: object) -> Result:
        if (left := self.deadline - time.monotonic()) > 1:
            result = isolated(function, *arguments, seconds=left)
            if not result.get("timed_out"):
                return result
        return {"status": "skipped", "detail": "there was no time left for it"}

    def record(self, name: str, result: Result) -> Result:
        self.checks[name] = result
        self.print(f"{result['status']:9}{name:29}{result['detail']}")
        if result.get("output"):
            err.print(result["output"])
        return result


def _fastest(rates: dict[str, float], default: float) -> str:
    best = max(rates, key=rates.__getitem__)
    return best if rates[best] > _GAIN * default else ""
