"""Machines that we describe to PyTorch and Lightning, without a GPU."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.fabric.utilities import rank_zero_only

from cauvis_lit.distributed import gpus
from cauvis_lit.distributed.launch import build_fabric, build_trainer, lone_fabric
from cauvis_lit.errors import UserError
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed import options as speed
from tests.helpers import TINY

CUDA = torch.device("cuda", 0)
T4, A100 = (7, 5), (8, 0)


@pytest.fixture
def cards(monkeypatch):
    def install(*capabilities):
        fakes = {
            "device_count": lambda: len(capabilities),
            "is_available": lambda: True,
            "init": lambda: None,
            "get_device_capability": lambda device: capabilities[device.index],
            "get_device_name": lambda _: "Tesla V100",
            "get_arch_list": lambda: ["sm_75", "sm_80"],
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr("cauvis_lit.distributed.launch.require_working", lambda _: None)

    return install


def options(*flags):
    return Settings([str(TINY)], ["--trainer.accelerator=auto", *flags]).trainer_arguments()


def failing(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize(
    ("machine", "devices", "precision"),
    [
        ([T4], "auto", "16-mixed"),
        ([A100, A100], "auto", "bf16-mixed"),
        ([A100, T4], "auto", "16-mixed"),
        ([T4, A100], "1,", "bf16-mixed"),
    ],
)
def test_the_default_precision_is_native_to_every_card(cards, machine, devices, precision):
    cards(*machine)
    trainer = build_trainer(options(f"--trainer.devices={devices}"), [])
    assert trainer.precision == precision
    assert (trainer.precision_plugin.scaler is not None) == (precision == "16-mixed")


@pytest.mark.parametrize(
    ("devices", "first"), [("2,", 2), ("[2]", 2), ("3,1", 3), ("2", 0), ("-1", 0), ("auto", 0)]
)
def test_load_takes_the_first_card_of_fit(cards, devices, first):
    cards(*[A100] * 4)
    chosen = options(f"--trainer.devices={devices}")
    assert lone_fabric(chosen).device.index == build_trainer(chosen, []).device_ids[0] == first


@pytest.mark.parametrize("flags", [[], ["--trainer.devices=4", "--trainer.num_nodes=2"]])
def test_each_slurm_task_may_see_only_its_own_card(cards, flags, monkeypatch):
    cards(A100)
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # Lightning sets it for the whole process.
    task = {"NTASKS": 8, "STEP_NUM_TASKS": 8, "NTASKS_PER_NODE": 4, "NNODES": 2, "JOB_NAME": "job"}
    for name, value in (task | {"PROCID": 6, "LOCALID": 2, "NODEID": 1}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    for runner in (build_trainer(options(*flags), []), build_fabric(options(*flags))):
        strategy = runner.strategy
        strategy.cluster_environment.validate_settings(strategy.num_processes, strategy.num_nodes)
        assert (runner.global_rank, runner.world_size, strategy.root_device) == (6, 8, CUDA)
    with pytest.raises(UserError, match="srun started 8 tasks for 3 devices"):
        build_trainer(options("--trainer.devices=3"), [])


def test_an_old_driver_is_named_with_its_remedy(cards, cli, monkeypatch):
    cards(A100)
    message = "The NVIDIA driver on your system is too old (found version 12020).\nSecond line."
    monkeypatch.setattr(torch.cuda, "init", failing(message))
    printed = cli("benchmark", "-c", TINY, "--trainer.accelerator=auto", error=message).err
    assert "Update it, or install torch for" in printed
    assert "Traceback" not in printed


def test_a_build_without_the_cards_architecture_is_named(cards, monkeypatch):
    cards((7, 0))
    monkeypatch.setattr(torch, "ones", failing("no kernel image is available for execution"))
    with pytest.raises(
        UserError, match=r"(?s)Tesla V100.*sm_70, and this build has code for sm_75"
    ):
        gpus.require_working(CUDA)


def test_a_build_without_cuda_says_that_it_leaves_the_gpu_idle(cli, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(gpus.shutil, "which", lambda name: name)
    assert gpus.unseen_gpu() is None
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "has no CUDA" in cli("benchmark", "-c", TINY, "--steps=1").err


@pytest.mark.parametrize(
    ("outcome", "said"),
    [
        (lambda *_: 1e-6, ""),
        (lambda *_: 0.3, "off by 3.0e-01"),
        (lambda *_: float("nan"), "off by nan"),
        (failing("Failed to find C compiler.\nSet CC."), "C compiler. Set CC."),
    ],
)
def test_a_kernel_that_fails_on_the_card_is_left_out(module, outcome, said, monkeypatch, capsys):
    monkeypatch.setattr(speed, "error_of_kernel", outcome)
    speed.Speed().apply(module.detector, "16-mixed", CUDA)
    printed = capsys.readouterr().err
    assert said in printed
    assert len(printed.splitlines()) == bool(said)
    assert {part.fused for part in module.modules() if hasattr(part, "fused")} == {not said}


def test_tf32_is_off_unless_it_is_asked_for(module, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(allow_tf32=False))
    for asked in (False, True):
        speed.Speed(kernels=False, tf32=asked).apply(module.detector, "32-true", CUDA)
        assert torch.backends.cuda.matmul.allow_tf32 == asked


NCCL = """
import sys, time, torch
from lightning.fabric.utilities import distributed as helpers
from lightning.pytorch.strategies import DDPStrategy
from cauvis_lit.__main__ import run

connect = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda _, **more: connect("gloo", **more)
DDPStrategy._get_process_group_backend = lambda _: "nccl"
torch.distributed.destroy_process_group = lambda: time.sleep(600)


class Communicator:
    def __del__(self, sleep=time.sleep):
        sleep(600)


communicator = Communicator()
sys.exit(run())
"""


def test_under_nccl_a_failing_rank_waits_in_no_collective(data, monkeypatch):
    """Gloo stands in for NCCL, whose teardown waits for the other ranks."""
    Path("nccl.py").write_text(NCCL)
    monkeypatch.setenv("GLIBC_TUNABLES", "")
    command = [sys.executable, "nccl.py", "fit", "-c", TINY, "--trainer.devices=2"]
    command.append("--trainer.callbacks+=cauvis_lit.doctor.runs.FailingRank")
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 1
    assert "error: RuntimeError: this rank was made to fail" in done.stderr
