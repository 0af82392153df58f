"""The supported precisions, and the default for a device."""

from collections.abc import Sequence

import torch

from cauvis_lit.distributed.gpus import has_native_bf16
from cauvis_lit.errors import UserError

DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}

# With PyTorch's default of 2¹⁶, a run would skip its first steps while the scale halves.
_FIRST_LOSS_SCALE = 2.0**10


def choose_precision(asked: str | int | None, devices: Sequence[torch.device]) -> str:
    """By default float32 on a CPU, bf16 on GPUs that all have it, and otherwise float16."""
    if asked is None:
        if devices[0].type == "cpu":
            return "32-true"
        return "bf16-mixed" if all(map(has_native_bf16, devices)) else "16-mixed"
    for name in DTYPES:
        if str(asked) in (name, name.partition("-")[0]):
            return name
    raise UserError(f"trainer.precision: {asked} is not offered; use one of {', '.join(DTYPES)}")


def loss_scaler(device_type: str) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(device_type, init_scale=_FIRST_LOSS_SCALE)
