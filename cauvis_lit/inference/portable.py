"""The detector with its pre- and post-processing, as one graph that other runtimes can run."""

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.detector import Detector

_FIXED_POINT_ONE = 2048  # OpenCV resizes uint8 images in fixed point.


def trace(detector: Detector, pipeline: Pipeline) -> ExportedProgram:
    """A program for any batch size, height and width."""
    model = Portable(detector, pipeline).requires_grad_(False).eval()
    example = torch.zeros(2, 90, 120, 3, dtype=torch.uint8)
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


class Portable(nn.Module):
    def __init__(self, detector: Detector, pipeline: Pipeline) -> None:
        super().__init__()
        self.detector, self.pipeline = detector, pipeline

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """RGB uint8 [B, H, W, 3] gives xyxy boxes [B, D, 4] in its pixels, scores and labels."""
        count, height, width, _ = images.shape
        pixels = resize(images, *self.pipeline.resized_shape(height, width)).permute(0, 3, 1, 2)
        sizes = torch.stack([torch.full((count,), side) for side in (width, height)], 1)
        return tuple(self.detector.detect(pixels.float(), sizes))


def resize(images: Tensor, height: int, width: int) -> Tensor:
    """Resizes uint8 [B, H, W, C] to int32 [B, height, width, C], bit-exactly as `cv2.resize` does.

    Resizing in floating point changes every eighth value by one, which is enough to move boxes.
    """
    rows = []
    for row, row_weight in _neighbours(images.shape[1], height):
        lines = images.index_select(1, row)
        left, right = (
            lines.index_select(2, column).int() * weight[:, None]
            for column, weight in _neighbours(images.shape[2], width)
        )
        rows.append((left + right) // 16 * row_weight[:, None, None] // 2**16)
    return (rows[0] + rows[1] + 2) // 4


def _neighbours(old: int, new: int) -> list[tuple[Tensor, Tensor]]:
    """The indices and weights of the old pixels before, and after, each new pixel's centre."""
    lengths = [torch.full((), length).double() for length in (old, new)]
    centres = ((torch.arange(new).double() + 0.5) * (lengths[0] / lengths[1]) - 0.5).float()
    before = centres.floor()
    weights = 1 - (centres - before), centres - before
    return [
        ((before.long() + step).clamp(0, old - 1), (weight * _FIXED_POINT_ONE).round().int())
        for step, weight in enumerate(weights)
    ]
