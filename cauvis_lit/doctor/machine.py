"""This machine's versions and devices, and a config's speed on it."""

import contextlib
import io
import json
import os
import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from cauvis_lit.cli import main
from cauvis_lit.distributed.gpus import require_working, unseen_gpu
from cauvis_lit.distributed.launch import build_fabric, precision_of
from cauvis_lit.doctor.comparisons import TINY
from cauvis_lit.doctor.isolation import Result
from cauvis_lit.errors import UserError
from cauvis_lit.training.settings import Settings

_PACKAGES = "cauvis-lit", "torch", "torchvision", "lightning", "timm", "triton", "numba"


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            found[name] = version(name)
    return found | {"cuda": torch.version.cuda}


def devices(flags: Sequence[str]) -> Result:
    """The devices and precision that `fit` would take. Each device runs a kernel."""
    options = Settings([str(TINY)], flags).trainer_arguments()
    fabric = build_fabric(options)
    chosen, cards = getattr(fabric.strategy, "parallel_devices", [fabric.device]), []
    for device in chosen:
        require_working(device)
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            free = torch.cuda.mem_get_info(device)[0]
            cards.append(
                {"index": device.index, "name": card.name, "sm": 10 * card.major + card.minor}
                | {"gib": round(card.total_memory / 2**30, 1), "free_gib": round(free / 2**30, 1)}
            )
    if options["accelerator"] == "auto" and (remark := unseen_gpu()):
        raise UserError(remark)
    precision = precision_of(fabric)
    detail = f"{len(chosen)} × {fabric.device.type}, {precision}"
    found = {"device": str(chosen[0]), "count": len(chosen), "cards": cards}
    return found | {"precision": precision, "detail": detail}


def benchmark(folder: Path, flags: Sequence[str]) -> Result:
    os.chdir(folder)  # The config's paths are relative to it.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["benchmark", *flags, "--json", "--debug"])
    if status:
        raise UserError(f"`benchmark` ended with status {status}")
    measured = json.loads(printed.getvalue())
    detail = "{train_images_per_s:.3g} images/s at {batch_size} a pass, in {peak_gib:.1f} GiB"
    return measured | {"detail": detail.format(**measured)}
