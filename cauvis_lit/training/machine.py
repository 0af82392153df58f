"""What a plan needs to know of the machine, and how long `custom_quick` takes on a CPU."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from cauvis_lit.utils.cores import usable_cores

# Seconds on two cores with AVX2; docs/plan.md has the method.
_STEP, _TOKEN, _BOX = 0.25, 1.3e-3, 6e-4
# Decoding the 3.25 files of a sample, for each pixel beyond those that `_STEP` includes.
_FILE_PIXEL, _INCLUDED_PIXELS = 16e-9, 1e6
_ATTENTION_TOKENS = 4000  # At this many tokens, attention costs as much as the rest.
_INFERENCE = 0.38  # Of an image's time in training.
_TIMES = {"avx512_bf16": 0.38, "avx512f": 0.7}  # Relative to AVX2, by the CPU's best instructions.


class Machine(NamedTuple):
    gpu_gib: float  # The first GPU's memory, or 0.
    cores: int
    instructions: str = ""  # A key of `_TIMES`, or empty for any other CPU.

    @classmethod
    def detect(cls, accelerator: str = "auto") -> "Machine":
        info = Path("/proc/cpuinfo")
        flags = info.read_text() if info.exists() else ""
        instructions = next((name for name in _TIMES if name in flags), "")
        return cls(0 if accelerator == "cpu" else _gpu_gib(), usable_cores(), instructions)

    @property
    def bf16(self) -> bool:
        return self.instructions == "avx512_bf16"

    def in_float32(self) -> "Machine":
        return self._replace(instructions="avx512f") if self.bf16 else self

    def step_seconds(self, pixels: float, images: int, boxes: float, file_pixels: float) -> float:
        """One step on two cores, with this many pixels and boxes in each input."""
        seconds = _STEP + images * (_image_seconds(pixels) + _BOX * boxes)
        decoding = images * _FILE_PIXEL * max(0, file_pixels - _INCLUDED_PIXELS)
        return seconds * _TIMES.get(self.instructions, 1) + decoding

    def inference_seconds(self, pixels: float) -> float:
        """One image on two cores."""
        return _INFERENCE * _image_seconds(pixels) * _TIMES.get(self.instructions, 1)

    @property
    def speed(self) -> float:
        """Relative to two cores. It is a guess that further cores help less and less."""
        return (min(self.cores, 16) / 2) ** 0.7


def _image_seconds(pixels: float) -> float:
    tokens = pixels / 16**2
    return _TOKEN * tokens * (1 + tokens / _ATTENTION_TOKENS)


def _gpu_gib() -> float:
    if "torch" not in sys.modules and not shutil.which("nvidia-smi"):
        return 0  # This spares `check` the seconds that importing PyTorch takes.
    import torch

    from cauvis_lit.distributed.gpus import require_driver

    if not torch.cuda.device_count():
        return 0
    require_driver()
    return torch.cuda.get_device_properties(0).total_memory / 2**30
