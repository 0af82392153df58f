"""Ways of running the detector that change its time and memory, but not what it computes."""

import functools
from dataclasses import dataclass

import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.utils.checkpoint import checkpoint

from cauvis_lit.detector import Detector
from cauvis_lit.layers.transformer import DecoderLayer, EncoderLayer


@dataclass
class Speed:
    """How the detector runs.

    Args:
        compile: Whether `torch.compile` compiles each kind of layer.
        checkpoint_activations: Whether to compute each layer again in the backward pass, in place
            of holding its activations: slower, for small cards.
    """

    compile: bool = False
    checkpoint_activations: bool = False

    def apply(self, detector: Detector, precision: str) -> None:
        for module in detector.modules():
            frozen = isinstance(module, nn.Linear) and not module.weight.requires_grad
            if frozen and precision == "bf16-mixed":
                module.to(torch.bfloat16)  # Autocast would do this anew in every pass.
            if self.checkpoint_activations and isinstance(module, Block | EncoderLayer):
                module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
            # Layers of one kind share their compiled code, which keeps compiling short.
            if self.compile and isinstance(module, Block | EncoderLayer | DecoderLayer):
                module.compile(dynamic=False)
