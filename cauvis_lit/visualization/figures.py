"""matplotlib's figures as PIL images."""

import io

from matplotlib.figure import Figure
from PIL import Image


def render(figure: Figure) -> Image.Image:
    figure.savefig(file := io.BytesIO(), format="tiff", dpi="figure")
    return Image.open(file).convert("RGB")
