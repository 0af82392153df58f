"""The detector with its pre- and post-processing, as one graph that other runtimes can run."""

import torch
from torch import Tensor, nn

from cauvis_lit.data.transforms import Pipeline
from cauvis_lit.detector import Detector

_ONE = 2048  # OpenCV resizes bytes in fixed point.


class Portable(nn.Module):
    def __init__(self, detector: Detector, pipeline: Pipeline) -> None:
        super().__init__()
        self.detector, self.pipeline = detector, pipeline

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """RGB bytes [B, H, W, 3] give boxes [B, D, 4] as xyxy in their pixels, scores, labels."""
        count, height, width, _ = images.shape
        pixels = resize(images, *self.pipeline.resized_shape(height, width)).permute(0, 3, 1, 2)
        sizes = torch.stack([torch.full((count,), side) for side in (width, height)], 1)
        boxes, scores, labels = self.detector.detect(pixels.float(), sizes)
        return boxes, scores, labels


def resize(images: Tensor, height: int, width: int) -> Tensor:
    """Bytes [B, H, W, C] as integers [B, height, width, C], exactly as `cv2.resize` gives them.

    Resizing in floating point moves every eighth value by one, which is enough to change boxes.
    """
    rows = []
    for index, share in _neighbours(images.shape[1], height):
        lines = images.index_select(1, index)
        left, right = (
            lines.index_select(2, column).int() * part[:, None]
            for column, part in _neighbours(images.shape[2], width)
        )
        rows.append((left + right) // 16 * share[:, None, None] // 2**16)
    return (rows[0] + rows[1] + 2) // 4


def _neighbours(old: int, new: int) -> list[tuple[Tensor, Tensor]]:
    """For each new pixel, the old one before its centre and the one after, with their shares."""
    lengths = [torch.full((), length).double() for length in (old, new)]
    centres = ((torch.arange(new).double() + 0.5) * (lengths[0] / lengths[1]) - 0.5).float()
    before = centres.floor()
    shares = 1 - (centres - before), centres - before
    return [
        ((before.long() + step).clamp(0, old - 1), (share * _ONE).round().int())
        for step, share in enumerate(shares)
    ]
