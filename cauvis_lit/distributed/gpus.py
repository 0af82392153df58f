"""Whether PyTorch can use this machine's GPUs, and if not, why."""

import os
import re
import shutil

import torch

from cauvis_lit.errors import UserError, full_message
from cauvis_lit.utils.private_apis import cpu_has_bf16

_WHEELS = "https://pytorch.org/get-started/locally"


def has_native_bf16(device: torch.device) -> bool:
    """`torch.cuda.is_bf16_supported` is also true where bf16 is emulated, as on a T4 or V100."""
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= 8
    return device.type != "cpu" or cpu_has_bf16()


def require_driver() -> None:
    """GPUs are counted without the CUDA runtime, so they are listed even if it cannot start."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        remedy = "Check that `nvidia-smi` works here, and the value of CUDA_VISIBLE_DEVICES."
        if not torch.backends.cuda.is_built():
            remedy = f"Install a build of torch with CUDA from {_WHEELS}."
        elif re.search("driver.* (too old|insufficient)", str(error), re.S):
            remedy = (
                f"The driver is too old for this build's CUDA {torch.version.cuda}. Update it, or "
                f"install torch for the CUDA version that `nvidia-smi` shows, from {_WHEELS}."
            )
        raise _unusable("the GPUs", error, remedy) from error


def require_working(device: torch.device) -> None:
    """Run one kernel, before any time is spent on data or weights."""
    if device.type != "cuda":
        return
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(device)
        remedy = "`nvidia-smi` shows if another job holds it; --trainer.devices picks others."
        if "no kernel image" in str(error):
            remedy = (
                f"The card is sm_{major}{minor}, and this build has code for "
                f"{', '.join(torch.cuda.get_arch_list())}. Install a build for its architecture "
                f"from {_WHEELS}: one for an older CUDA if the card is older than those, or else "
                "for a newer one."
            )
        name = f"GPU {device.index} ({torch.cuda.get_device_name(device)})"
        raise _unusable(name, error, remedy) from error


def unseen_gpu() -> str | None:
    """A warning if the machine has NVIDIA's driver, but torch was built without CUDA."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.backends.cuda.is_built() or hidden or not shutil.which("nvidia-smi"):
        return None
    return (
        f"torch {torch.__version__} has no CUDA, so this runs on the CPU. "
        f"To use the machine's GPU, install another build from {_WHEELS}."
    )


def _unusable(what: str, error: Exception, remedy: str) -> UserError:
    return UserError(
        f"torch {torch.__version__} cannot use {what}: {full_message(error)}\n"
        f"{remedy} --trainer.accelerator cpu runs without a GPU."
    )
