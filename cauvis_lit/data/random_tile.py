"""A random tile of a large image, to train on."""

import numpy as np

from cauvis_lit.ground_truth import GroundTruth
from cauvis_lit.sizes import OVERLAP

_ON_A_BOX = 0.8  # The other tiles lie anywhere, and teach the background.
_MIN_VISIBLE = 0.4  # Of a box's side.


def random_tile(
    image: np.ndarray, truth: GroundTruth, shape: tuple[int, int], random: np.random.Generator
) -> tuple[np.ndarray, GroundTruth]:
    """A tile of this height and width, with its boxes in its own pixels."""
    whole, sides = np.array(image.shape[1::-1]), np.array(shape[::-1])
    boxes = truth.boxes.reshape(-1, 2, 2).clip(0, whole)
    on_a_box = len(boxes) and random.random() < _ON_A_BOX
    point = random.uniform(*(random.choice(boxes) if on_a_box else (0, whole)))
    left, top = corner = (point - random.random(2) * sides).astype(int).clip(0, whole - sides)
    inside = (boxes - corner).clip(0, sides)
    visible, lengths = (corners[:, 1] - corners[:, 0] for corners in (inside, boxes))
    # Merging the tiles needs every piece of a large object that reaches past the overlap.
    kept = (visible >= np.minimum(_MIN_VISIBLE * lengths, OVERLAP / 2 * sides)).all(1)
    truth = truth._replace(boxes=inside.reshape(-1, 4).astype(np.float32)).take(kept)
    return image[top : top + sides[1], left : left + sides[0]], truth
