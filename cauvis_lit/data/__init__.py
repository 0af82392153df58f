"""Reading data sets, and loading them as batches."""

from cauvis_lit.data.formats.any_format import AnyFormat
from cauvis_lit.data.formats.benchmarks import VOC, SingleDGOD
from cauvis_lit.data.module import DetectionData
from cauvis_lit.data.split import Reader, Split

__all__ = ["VOC", "AnyFormat", "DetectionData", "Reader", "SingleDGOD", "Split"]
