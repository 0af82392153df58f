"""The devices, precision and cluster that a command runs on, as a Trainer or a Fabric."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import lightning
import torch
from lightning.fabric import plugins as fabric_plugins
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.distributed import (
    _destroy_dist_connection,
    _set_num_threads_if_needed,
)
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import (
    Callback,
    Checkpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision

from cauvis_lit.distributed.cluster import OneGpuPerTask, check_launch, find_environment
from cauvis_lit.distributed.gpus import require_driver, require_working, unseen_gpu
from cauvis_lit.distributed.precision import choose_precision, loss_scaler
from cauvis_lit.distributed.signals import LAUNCHER, watch
from cauvis_lit.errors import UserError, full_message
from cauvis_lit.utils.console import err

_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true")
_REPLACED_CALLBACKS = {
    (Checkpoint,): "the run saves itself, see save_every_minutes",
    (WeightAveraging, StochasticWeightAveraging): "use model.average_decay",
}


def _hardware(
    arguments: Mapping[str, Any], mixed_precision: Callable[..., object], alone: bool = False
) -> dict[str, Any]:
    """Those of the `trainer` settings that Fabric shares, with their defaults filled in.

    Args:
        arguments: The settings.
        mixed_precision: The Trainer's or Fabric's plugin for it.
        alone: Whether to take the first device only, whatever job this process is part of.
    """
    accelerator, devices = arguments["accelerator"], arguments["devices"]
    nodes, strategy = arguments["num_nodes"], arguments["strategy"]
    if strategy not in _STRATEGIES and getattr(strategy, "_start_method", None) != "popen":
        raise UserError("trainer.strategy: use auto or ddp; sharding and spawning are not offered")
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
    """A Trainer as `DetectionData` needs it, with these callbacks before the user's own."""
    theirs = arguments["callbacks"] or []
    theirs = theirs if isinstance(theirs, list) else [theirs]
    for kinds, advice in _REPLACED_CALLBACKS.items():
        if found := [type(callback).__name__ for callback in theirs if isinstance(callback, kinds)]:
            raise UserError(f"trainer.callbacks: {found[0]} would not resume exactly; {advice}")
    ours = {
        "callbacks": [*callbacks, *theirs],
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": bool(arguments["enable_model_summary"]),
        "num_sanity_val_steps": arguments["num_sanity_val_steps"] or 0,
        "reload_dataloaders_every_n_epochs": 1,
        "use_distributed_sampler": False,
    }
    with _explained():
        trainer = lightning.Trainer(**{**arguments, **_hardware(arguments, MixedPrecision), **ours})
    # Otherwise, under SLURM, a stale `hpc_ckpt_1.ckpt` in the folder would replace the weights.
    trainer._checkpoint_connector._user_managed = True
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
    """Start this node's other ranks, unless something else did, and connect with all ranks.

    Do this before anything that can fail on one rank alone, or the others would wait for it.
    """
    strategy: Any = runner.strategy
    device = strategy.root_device

    def connect() -> None:
        # Lightning would kill this process too when one of them ends, saying nothing of the cause.
        watch.ranks += strategy.launcher.procs
        strategy.launcher.procs.clear()
        del os.environ[LAUNCHER]
        require_working(strategy.root_device)
        strategy.setup_environment()
        # Under NCCL, Lightning ends with this collective. A rank that has failed would wait in it
        # for the others, while they wait for its gradients.
        atexit.unregister(_destroy_dist_connection)

    if strategy.launcher:
        # Otherwise DDP regroups the gradients after its first step. Three or more ranks would then
        # add them up in another order in the first step of a resumed run than in an unbroken one.
        strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
        # Lightning builds DDP on a stream of its own, of which PyTorch would warn in every run.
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
    """On the first of several ranks, before the launch: its device alone, with a rank's threads."""
    strategy: Any = fabric.strategy
    if strategy.launcher is None or strategy.local_rank or strategy.node_rank:
        return None
    _set_num_threads_if_needed(strategy.num_processes)
    return lone_fabric(arguments)


def precision_of(fabric: lightning.Fabric) -> str:
    return str(fabric.strategy.precision.precision)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"trainer: {full_message(error)}") from error
