"""The detector with its pre- and post-processing, as one graph that other runtimes can run."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.detector import Detector

_FIXED_POINT = 2048  # OpenCV resizes uint8 images in fixed point.


def trace(detector: Detector, pipeline: Pipeline, half: bool = False) -> ExportedProgram:
    """A program for any batch size, height and width. `half` is mixed precision in float16."""
    model = Portable(detector, pipeline, half).requires_grad_(False).eval()
    example = torch.zeros(2, 90, 120, 3, dtype=torch.uint8)
    if half:
        _round_weights(model, example[:1])
    dynamic = dict.fromkeys(range(3), Dim.DYNAMIC)
    program = torch.export.export(model, (example,), dynamic_shapes=[dynamic])
    # A graph with autocast regions only loads after `run_decompositions`. With example inputs, that
    # also traces the shape guards, whose min and max make torch 2.11 require height < width.
    example_inputs, program.example_inputs = program.example_inputs, None
    program = program.run_decompositions({})
    program.example_inputs = example_inputs
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It holds the paths of the exporting machine.
    return program


def _round_weights(model: nn.Module, example: Tensor) -> None:
    """Store in float16 the layers that autocast would convert in each call."""

    def round_layer(layer: nn.Module, _: object) -> None:
        if torch.is_autocast_enabled("cpu"):
            layer.half()

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(round_layer))
        model(example)


class Portable(nn.Module):
    def __init__(self, detector: Detector, pipeline: Pipeline, half: bool) -> None:
        super().__init__()
        self.detector, self.pipeline, self.in_float16 = detector, pipeline, half

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """RGB uint8 [B, H, W, 3] gives xyxy boxes [B, D, 4] in its pixels, scores and labels."""
        count, height, width, _ = images.shape
        pixels = resize(images, *self.pipeline.resized_shape(height, width))
        sizes = torch.stack([torch.full((count,), side) for side in (width, height)], 1)
        with torch.autocast("cpu", torch.float16, self.in_float16, cache_enabled=False):
            return tuple(self.detector.detect(pixels, sizes))


def resize(images: Tensor, height: int, width: int) -> Tensor:
    """Resizes uint8 [B, H, W, C] to float32 [B, C, height, width], rounding as `cv2.resize` does.

    Resizing in floating point changes every eighth value by one, which is enough to move boxes.
    """
    values = images.float()  # TensorRT takes uint8 only to convert it to floats.
    rows = []
    for row, row_weight in _neighbours(images.shape[1], height):
        lines = values.index_select(1, row)
        left, right = (
            lines.index_select(2, column).permute(0, 3, 1, 2) * weight
            for column, weight in _neighbours(images.shape[2], width)
        )
        # OpenCV keeps 7 bits after the point here, and 2 after the next product. That product
        # has more bits than float32, so it is taken in two parts.
        line, scaled = ((left + right) * 128).floor(), row_weight[:, None] * 64
        high, low = scaled.floor(), scaled - scaled.floor()
        rows.append((line * (high / 2048) + (line * low).floor() / 2048).floor())
    return ((rows[0] + rows[1] + 2) / 4).floor()


def _neighbours(old: int, new: int) -> list[tuple[Tensor, Tensor]]:
    """The indices and weights of the old pixels before, and after, each new pixel's centre."""
    # The centre is (i + ½) × old / new − ½. Whole numbers keep it exact without float64.
    numerators, denominator = (2 * torch.arange(new) + 1) * old - new, torch.full((), 2 * new)
    whole = numerators // denominator
    centres = whole + (numerators - whole * denominator) / denominator
    before = centres.floor()
    weights = 1 - (centres - before), centres - before
    return [
        ((before + step).clamp(0, old - 1).long(), (weight * _FIXED_POINT).round() / _FIXED_POINT)
        for step, weight in enumerate(weights)
    ]
