"""What a plan needs to know of the machine, and how long `custom_small` takes on a CPU."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from cauvis_lit.utils.cores import usable_cores

# Seconds on two cores in float32; docs/plan.md has the method.
_STEP, _TOKEN, _BOX = 0.1, 1e-3, 5e-4
_ATTENTION_TOKENS = 4000  # At this many tokens, attention costs as much as the rest.
_INFERENCE = 0.3  # Of an image's time in training.
_BF16 = 0.65


class Machine(NamedTuple):
    gpu_gib: float  # The first GPU's memory, or 0.
    cores: int
    bf16: bool  # Whether the CPU multiplies bf16 matrices natively.

    @classmethod
    def detect(cls, accelerator: str = "auto") -> "Machine":
        info = Path("/proc/cpuinfo")
        bf16 = info.exists() and "avx512_bf16" in info.read_text()
        return cls(0 if accelerator == "cpu" else _gpu_gib(), usable_cores(), bf16)

    def step_seconds(self, pixels: float, images: int, boxes: float) -> float:
        """One step on two cores, with this many pixels and boxes in each image."""
        return _STEP + images * (self._image_seconds(pixels) + _BOX * boxes)

    def inference_seconds(self, pixels: float) -> float:
        """One image on two cores."""
        return _INFERENCE * self._image_seconds(pixels)

    @property
    def speed(self) -> float:
        """Relative to two cores. It is a guess that further cores help less and less."""
        return (min(self.cores, 16) / 2) ** 0.7

    def _image_seconds(self, pixels: float) -> float:
        tokens = pixels / 16**2
        return _TOKEN * tokens * (1 + tokens / _ATTENTION_TOKENS) * (_BF16 if self.bf16 else 1)


def _gpu_gib() -> float:
    if "torch" not in sys.modules and not shutil.which("nvidia-smi"):
        return 0  # This spares `check` the seconds that importing PyTorch takes.
    import torch

    from cauvis_lit.distributed.gpus import require_driver

    if not torch.cuda.device_count():
        return 0
    require_driver()
    return torch.cuda.get_device_properties(0).total_memory / 2**30
