"""`benchmark`: time a training step and inference on random images."""

import json
import math
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext

import torch
from lightning import Fabric

from cauvis_lit.data import DetectionData
from cauvis_lit.distributed.gpus import require_working
from cauvis_lit.distributed.launch import build_fabric, first_alone, launch, precision_of
from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.errors import UserError
from cauvis_lit.structures import Inputs, Step
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed.graphs import cuda_graphs
from cauvis_lit.training.speed.pass_size import size_training_passes
from cauvis_lit.training.speed.trial import random_images, with_random_boxes
from cauvis_lit.utils.console import out


def run(arguments: Namespace, overrides: list[str]) -> None:
    for name in ("batch_size", "steps", "devices"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            raise UserError(f"--{name}: {value} is not a number above 0")
    devices = ["--trainer.devices", str(arguments.devices)] if arguments.devices else []
    settings = Settings(arguments.config, ["--trainer.devices", "1", *overrides, *devices])
    data, options = settings.data(), settings.trainer_arguments()
    fabric = build_fabric(options)
    precision, steps = precision_of(fabric), arguments.steps
    module = settings.module(pretrained=False)  # Random weights take the same time.
    speed, dtype = settings.speed(), DTYPES[precision]
    graphs, device = speed.cuda_graphs and fabric.device.type == "cuda", fabric.device

    def infer() -> None:
        with torch.inference_mode(), fabric.autocast():
            module.detector.detect(*inputs.on(fabric.device))

    def time_training(fabric: Fabric) -> tuple[float, float]:
        with cuda_graphs(module, data, count, device, dtype) if graphs else nullcontext():
            return _time(_step_function(fabric, module, data, crops), steps, fabric)

    alone = first_alone(fabric, options)
    require_working(device)
    compiled = speed.apply(module.detector, precision, device)
    if not arguments.batch_size:
        size_training_passes(module, data, device, dtype, graphs)
    share = math.ceil(data.batch_size / fabric.world_size)  # No pass of `fit` is larger.
    count = arguments.batch_size or (
        min(data.device_batch_size, share) if data.automatic_passes else data.device_batch_size
    )
    inputs, crops = (random_images(data, count, size) for size in (None, data.crop_size))
    if device.type == "cuda":
        inputs, crops = (x._replace(images=x.images.pin_memory()) for x in (inputs, crops))
        torch.cuda.reset_peak_memory_stats(device)
    # Before the other ranks start, or while they wait.
    one_device_s = time_training(alone)[0] if alone else None
    launch(fabric)
    train_s, train_warmup_s = time_training(fabric)
    module.eval()
    infer_s, infer_warmup_s = _time(infer, steps, fabric)
    measured = {
        "train_s": train_s,
        "infer_s": infer_s,
        "peak_gib": _peak_bytes(fabric.device) / 2**30,
        "train_images_per_s": count * fabric.world_size / train_s,
        "infer_images_per_s": count * fabric.world_size / infer_s,
        "warmup_s": train_warmup_s + infer_warmup_s,
        "one_device_train_s": one_device_s or train_s,
        "efficiency": (one_device_s or train_s) / train_s,
        "gradient_mb": sum(p.nbytes for p in module.parameters() if p.requires_grad) / 1e6,
    }
    result = {name: round(value, 4) for name, value in measured.items()} | {
        "batch_size": count,
        "steps": steps,
        "devices": fabric.world_size,
        "device": fabric.device.type,
        "threads": torch.get_num_threads(),
        "precision": precision,
        "compiled": compiled,
        "kernels": all(getattr(part, "fused", True) for part in module.modules()),
        "cuda_graphs": graphs,
    }
    if fabric.is_global_zero:
        lines = "\n".join(f"{name:20}{value}" for name, value in result.items())
        out.print(json.dumps(result) if arguments.json else lines)


def _step_function(
    fabric: Fabric, module: DetectionModule, data: DetectionData, inputs: Inputs
) -> Callable[[], object]:
    """A function that takes `fit`'s step, with new boxes each time."""
    module.to(fabric.device)
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    return lambda: module.take_step(Step([with_random_boxes(data, inputs)], 0), model, optimizer)


def _time(action: Callable[[], object], steps: int, fabric: Fabric) -> tuple[float, float]:
    """The median seconds of a call after the first, and how much longer the first one took."""
    seconds = []
    for _ in range(steps + 1):
        fabric.barrier()
        start = time.perf_counter()
        action()
        if fabric.device.type != "cpu":
            torch.accelerator.synchronize(fabric.device)
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[1:])
    return median, max(0.0, seconds[0] - median)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
