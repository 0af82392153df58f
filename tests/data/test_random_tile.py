import numpy as np

from cauvis_lit.data.random_tile import random_tile
from cauvis_lit.ground_truth import GroundTruth


def test_tiles_show_rare_specks_everywhere_in_the_tile_and_some_background():
    image, boxes = np.zeros((900, 1600, 3), "u1"), [[700, 400, 710, 410], [200, 600, 210, 610]]
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 1
    truth = GroundTruth(np.zeros(2), np.float32(boxes), np.arange(2), np.zeros(2, bool))
    random, centres = np.random.default_rng(0), []
    for _ in range(400):
        tile, shown = random_tile(image, truth, (100, 160), random)
        assert tile.shape == (100, 160, 3)
        for left, top, right, bottom in shown.boxes.astype(int):
            assert tile[top:bottom, left:right].sum() == tile.sum() > 0
            centres.append([(left + right) / 2, (top + bottom) / 2])
        assert len(shown.boxes) or tile[..., 0].sum() < 40
    assert 280 < len(centres) < 350
    assert np.histogram2d(*np.transpose(centres), 3, [[0, 160], [0, 100]])[0].min() > 15
