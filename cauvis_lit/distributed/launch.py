"""Building a command's Trainer or Fabric, and starting its ranks."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import lightning
import torch
from lightning.fabric import plugins as fabric_plugins
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import Callback, Checkpoint
from lightning.pytorch.plugins import MixedPrecision

from cauvis_lit.distributed.cluster import OneGpuPerTask, check_launch, find_environment
from cauvis_lit.distributed.gpus import require_driver, require_working, unseen_gpu
from cauvis_lit.distributed.precision import choose_precision, loss_scaler
from cauvis_lit.distributed.signals import LAUNCHER, watch
from cauvis_lit.errors import UserError, full_message
from cauvis_lit.training import private_apis
from cauvis_lit.utils.console import err

_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true")


def _hardware(
    arguments: Mapping[str, Any], mixed_precision: Callable[..., object], alone: bool = False
) -> dict[str, Any]:
    """The `trainer` settings that Fabric also takes, with their defaults filled in.

    Args:
        arguments: The settings.
        mixed_precision: The Trainer's or Fabric's plugin for it.
        alone: Whether to take the first device only, whatever job this process is part of.
    """
    accelerator, devices = arguments["accelerator"], arguments["devices"]
    nodes, strategy = arguments["num_nodes"], arguments["strategy"]
    if strategy not in _STRATEGIES and not private_apis.launches_subprocesses(strategy):
        raise UserError(
            "trainer.strategy: use auto or ddp; sharding and spawning are not supported"
        )
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.device_count() else "cpu"
    elif accelerator == "gpu" and not torch.backends.mps.is_available():
        accelerator = "cuda"
    environment = LightningEnvironment() if alone else find_environment(accelerator)
    if isinstance(environment, OneGpuPerTask):
        if str(devices).isdigit() and (int(devices), nodes) != (1, 1):
            check_launch(int(devices), nodes)
        devices, nodes = 1, environment.world_size()
    if accelerator == "cuda":
        require_driver()
        devices = CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices)
    if alone:
        devices, nodes, strategy = devices[:1] if isinstance(devices, list) else 1, 1, "auto"

    if accelerator == "cuda":
        cards = CUDAAccelerator.get_parallel_devices(devices)
    else:
        cards = [torch.device("cpu" if accelerator == "cpu" else "mps")]
    precision = choose_precision(arguments["precision"], cards)
    chosen = {"accelerator": accelerator, "devices": devices, "num_nodes": nodes}
    chosen |= {"strategy": strategy, "precision": precision, "plugins": [environment]}
    if precision == "16-mixed":  # Lightning's default would turn into bf16 on a CPU.
        plugin = mixed_precision(precision, cards[0].type, loss_scaler(cards[0].type))
        chosen |= {"precision": None, "plugins": [environment, plugin]}
    return chosen


def build_trainer(arguments: Mapping[str, Any], callbacks: Sequence[Callback]) -> lightning.Trainer:
    """The Trainer of a command, with these callbacks before the user's own."""
    configured = _objects(arguments["callbacks"])
    if found := [type(c).__name__ for c in configured if isinstance(c, Checkpoint)]:
        raise UserError(
            f"trainer.callbacks: {found[0]} would not resume exactly; "
            "the run saves itself, see save_every_minutes"
        )
    fixed = {
        "callbacks": [*callbacks, *configured],
        "logger": _objects(arguments["logger"]) or False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": bool(arguments["enable_model_summary"]),
        "num_sanity_val_steps": arguments["num_sanity_val_steps"] or 0,
    }
    with _explained():
        trainer = lightning.Trainer(
            **{**arguments, **_hardware(arguments, MixedPrecision), **fixed}
        )
    private_apis.ignore_hpc_checkpoints(trainer)
    check_launch(trainer.num_devices, trainer.num_nodes)
    return trainer


def build_fabric(arguments: Mapping[str, Any]) -> lightning.Fabric:
    with _explained():
        hardware = _hardware(arguments, fabric_plugins.MixedPrecision)
        fabric = lightning.Fabric(**hardware)
    check_launch(len(getattr(fabric.strategy, "parallel_devices", [0])), hardware["num_nodes"])
    return fabric


def lone_fabric(arguments: Mapping[str, Any]) -> lightning.Fabric:
    """The first of the named devices, whatever job this process is part of."""
    with _explained():
        fabric = lightning.Fabric(**_hardware(arguments, fabric_plugins.MixedPrecision, alone=True))
    require_working(fabric.device)
    return fabric


def launch(runner: lightning.Trainer | lightning.Fabric) -> None:
    """Start this node's other ranks, unless srun or torchrun did, and connect all ranks.

    Do this before anything that can fail on one rank alone, or the others would wait for it.
    """
    strategy: Any = runner.strategy
    device = strategy.root_device

    def connect() -> None:
        # When a rank ends, Lightning would kill this process too, without giving the cause.
        watch.ranks += strategy.launcher.procs
        strategy.launcher.procs.clear()
        del os.environ[LAUNCHER]
        require_working(strategy.root_device)
        strategy.setup_environment()
        # A failed rank would wait in the teardown while the others wait for its gradients.
        private_apis.skip_process_group_teardown()

    if strategy.launcher:
        private_apis.keep_ddp_buckets(strategy)
        # Lightning builds DDP on a side stream, and PyTorch would warn of that in every run.
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        os.environ[LAUNCHER] = str(os.getpid())
        with _explained():
            strategy.launcher.launch(connect)
    else:
        require_working(device)
    if isinstance(runner, lightning.Fabric):
        runner.launch()
    if device.type == "cpu" and runner.is_global_zero and (remark := unseen_gpu()):
        err.print(remark)


def first_alone(fabric: lightning.Fabric, arguments: Mapping[str, Any]) -> lightning.Fabric | None:
    """On rank 0 of several, before the launch: a Fabric of its device, with one rank's threads."""
    strategy: Any = fabric.strategy
    if strategy.launcher is None or strategy.local_rank or strategy.node_rank:
        return None
    private_apis.limit_threads_as_for_a_rank(strategy.num_processes)
    return lone_fabric(arguments)


def precision_of(fabric: lightning.Fabric) -> str:
    return str(fabric.strategy.precision.precision)


def _objects(setting: Any) -> list[Any]:
    """The callbacks or loggers of a setting that can also be one object, a boolean or None."""
    if setting is None or isinstance(setting, bool):
        return []
    return setting if isinstance(setting, list) else [setting]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"trainer: {full_message(error)}") from error
