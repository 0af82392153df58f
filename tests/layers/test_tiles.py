import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cauvis_lit.layers.tiles import merge_tiles
from cauvis_lit.sizes import OVERLAP, tile_windows
from cauvis_lit.structures import BatchDetections

SIZES = st.tuples(st.integers(1, 900), st.integers(1, 900))
TILES = st.tuples(st.integers(100, 400), st.integers(100, 400))


def seen_by_tiles(boxes, labels, windows, random, noise=0.0):
    """What a good detector reports in each tile: the visible part of every object."""
    corners = windows[:, None, [0, 1, 0, 1]]
    pieces = boxes.clip(corners, windows[:, None, [2, 3, 2, 3]]) - corners
    is_visible = (pieces[..., 2:] > pieces[..., :2]).all(-1)
    pieces = pieces + random.uniform(-noise, noise, pieces.shape)
    scores = is_visible * random.uniform(0.5, 1, is_visible.shape)
    labels = torch.tensor(labels).expand(scores.shape)
    return BatchDetections(torch.tensor(pieces).float(), torch.tensor(scores).float(), labels)


@given(SIZES, TILES)
def test_tiles_cover_the_image_and_overlap(size, tile):
    windows = tile_windows(size, tile)
    assert (windows[:, 2:] - windows[:, :2] == np.minimum(size, tile)).all()
    for axis in range(2):
        starts, ends = np.unique(windows[:, axis]), np.unique(windows[:, axis + 2])
        assert (starts[0], ends[-1]) == (0, size[axis])
        assert (ends[:-1] - starts[1:] >= OVERLAP * tile[axis] - 1).all()


@given(TILES, st.integers(0, 999), st.sampled_from([8, 40, 150, 600]))
def test_each_object_is_found_once_and_whole_whatever_its_size(tile, seed, largest):
    random, windows = np.random.default_rng(seed), tile_windows((900, 700), tile)
    corners = random.uniform(0, (890, 690), (30, 2))
    ends = np.minimum(corners + random.uniform(5, largest, (30, 2)), (900, 700))
    boxes = np.concatenate([corners, ends], 1)
    merged = merge_tiles(seen_by_tiles(boxes, range(30), windows, random, 0.4), windows, 500)
    assert merged.scores[0, :30].all()
    assert not merged.scores[0, 30:].any()
    assert (merged.scores[0].diff() <= 0).all()
    found = merged.boxes[0, :30][merged.labels[0, :30].argsort()]
    np.testing.assert_allclose(found, boxes, atol=1)


@pytest.mark.parametrize("side", [12, 70])
def test_a_crowd_of_touching_objects_stays_apart(side):
    windows = tile_windows((10 * side + 300, 10 * side), (128, 100))
    corners = side * np.stack(np.mgrid[:10, :10], -1).reshape(-1, 2)
    boxes = np.concatenate([corners, corners + side], 1)
    seen = seen_by_tiles(boxes, [0] * 100, windows, np.random.default_rng(0))
    merged = merge_tiles(seen, windows, 300)
    assert sorted(merged.boxes[merged.scores > 0].tolist()) == sorted(boxes.tolist())
