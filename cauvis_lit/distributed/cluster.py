"""Detecting the launcher, and checking that its tasks match the devices."""

import os

import torch
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from cauvis_lit.errors import UserError


class OneGpuPerTask(SLURMEnvironment):
    """Under `--gpus-per-task=1` each task sees only its own GPU, as if it were a node."""

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Lightning would compare them with SLURM's real nodes."""


def find_environment(accelerator: str) -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    # Lightning would treat a single task as one of several, and train on only part of the data.
    # Its auto-requeue is off because it saves in the middle of a step.
    if _slurm_tasks() == 1:
        return LightningEnvironment()
    one_gpu = accelerator == "cuda" and torch.cuda.device_count() == 1
    return (OneGpuPerTask if one_gpu else SLURMEnvironment)(auto_requeue=False)


def check_launch(devices: int, nodes: int) -> None:
    if TorchElasticEnvironment.detect():
        return
    if nodes > 1 and _slurm_tasks() == 1 and "NODE_RANK" not in os.environ:
        raise UserError(f"trainer.num_nodes: {nodes} nodes need srun, torchrun or NODE_RANK")
    if _slurm_tasks() not in (1, devices * nodes):
        raise UserError(
            f"trainer.devices: srun started {_slurm_tasks()} tasks for {devices * nodes} "
            "devices; make --ntasks-per-node equal trainer.devices, "
            "and --nodes equal trainer.num_nodes"
        )


def _slurm_tasks() -> int:
    """How many copies of this command `srun` started. A batch script or a shell runs it once."""
    in_shell = "SLURM_PTY_PORT" in os.environ and os.isatty(0)
    return 1 if in_shell else int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
