"""Reading data sets, and loading them as batches."""

from typing import TYPE_CHECKING

from cauvis_lit.data.base import BaseDetectionData
from cauvis_lit.data.formats.any_format import AnyFormat
from cauvis_lit.data.formats.benchmarks import VOC, SingleDGOD
from cauvis_lit.data.split import Reader, Split

__all__ = [
    "VOC",
    "AnyFormat",
    "BaseDetectionData",
    "DetectionData",
    "Reader",
    "SingleDGOD",
    "Split",
]

if TYPE_CHECKING:
    from cauvis_lit.data.module import DetectionData
else:

    def __getattr__(name: str) -> type:
        """`DetectionData` is imported on first use, so that reading labels needs no PyTorch."""
        if name != "DetectionData":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from cauvis_lit.data.module import DetectionData

        return DetectionData
