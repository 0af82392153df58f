"""Pretrained detectors of the transformers library, which is imported only when one is used."""

from cauvis_lit.pretrained.architecture import Architecture
from cauvis_lit.pretrained.detector import PretrainedDetector

__all__ = ["Architecture", "PretrainedDetector"]
