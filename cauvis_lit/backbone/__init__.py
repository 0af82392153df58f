"""From images to feature maps: the frozen ViT, its adapter and the pyramid."""

from cauvis_lit.backbone.cauvis import Cauvis
from cauvis_lit.backbone.interfaces import Adapter, Backbone, Neck
from cauvis_lit.backbone.pyramid import Pyramid
from cauvis_lit.backbone.vit import FrozenViT

__all__ = ["Adapter", "Backbone", "Cauvis", "FrozenViT", "Neck", "Pyramid"]
