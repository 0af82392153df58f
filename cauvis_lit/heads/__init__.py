"""From feature maps to sets of predictions."""

from cauvis_lit.heads.denoising import Denoiser
from cauvis_lit.heads.dino import DINO
from cauvis_lit.heads.interface import Head

__all__ = ["DINO", "Denoiser", "Head"]
