"""`benchmark`: time a training step and inference on made-up images."""

import json
import resource
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable

import torch
from lightning import Fabric

from cauvis_lit.console import out
from cauvis_lit.errors import UserError
from cauvis_lit.structures import Step, Targets, TrainingBatch
from cauvis_lit.training.hardware import build_fabric, precision_of
from cauvis_lit.training.settings import Settings

_BOXES = 14  # In each image: about the benchmark's mean.


def run(arguments: Namespace, overrides: list[str]) -> None:
    for name in ("batch_size", "steps", "devices"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            raise UserError(f"--{name}: {value} is not a number above 0")
    devices = ["--trainer.devices", str(arguments.devices)] if arguments.devices else []
    settings = Settings(arguments.config, ["--trainer.devices", "1", *overrides, *devices])
    data, options, speed = settings.data(), settings.trainer_arguments(), settings.speed()
    fabric = build_fabric(options)
    precision = precision_of(fabric)
    module = settings.module(pretrained=False)  # Random weights take the same time.
    compiled = speed.apply(module.detector, precision)
    fabric.launch()
    module.to(fabric.device)
    model, optimizer = fabric.setup(module, module.configure_optimizers())

    count, side = arguments.batch_size or data.device_batch_size, data.image_size
    images = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
    images = images.pin_memory() if fabric.device.type == "cuda" else images
    sizes = torch.full((count, 2), side, device=fabric.device)

    def train() -> None:
        extents = 0.02 + 0.25 * torch.rand(count, _BOXES, 2)
        boxes = torch.cat([0.7 * torch.rand_like(extents) + extents / 2, extents], -1)
        labels = torch.randint(len(data.classes), (count, _BOXES))
        batch = TrainingBatch(images, Targets.pad(list(labels), list(boxes)), int(labels.sum()))
        module.take_step(Step([batch], epoch=0), model, optimizer)

    def infer() -> None:
        with torch.inference_mode(), fabric.autocast():
            module.detector.detect(images.to(fabric.device, non_blocking=True), sizes)

    train_s, train_warmup_s = _time(train, arguments.steps, fabric)
    module.eval()
    infer_s, infer_warmup_s = _time(infer, arguments.steps, fabric)
    figures = {
        "train_s": train_s,
        "infer_s": infer_s,
        "peak_gib": _peak_bytes(fabric.device) / 2**30,
        "train_images_per_s": count * fabric.world_size / train_s,
        "infer_images_per_s": count * fabric.world_size / infer_s,
        "warmup_s": train_warmup_s + infer_warmup_s,
    }
    result = {name: round(value, 4) for name, value in figures.items()} | {
        "batch_size": count,
        "steps": arguments.steps,
        "devices": fabric.world_size,
        "device": fabric.device.type,
        "threads": torch.get_num_threads(),
        "precision": precision,
        "compiled": compiled,
    }
    if fabric.is_global_zero:
        lines = "\n".join(f"{name:20}{value}" for name, value in result.items())
        out.print(json.dumps(result) if arguments.json else lines)


def _time(action: Callable[[], None], steps: int, fabric: Fabric) -> tuple[float, float]:
    """The median seconds of a call after the first, and how much longer the first one took."""
    seconds = []
    for _ in range(steps + 1):
        fabric.barrier()
        start = time.perf_counter()
        action()
        if fabric.device.type != "cpu":
            torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[1:])
    return median, max(0.0, seconds[0] - median)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
