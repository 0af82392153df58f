"""Sample images of each split with their ground truth, to check that the boxes fit the objects."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from cauvis_lit.data import Split
from cauvis_lit.data.images import read_image
from cauvis_lit.errors import UserError
from cauvis_lit.visualization.drawing import class_colour, display_name, draw_labels, text_mask

_COLUMNS, _ROWS, _WIDTH, _GAP, _FONT_SIZE = 4, 6, 480, 8, 12


def contact_sheet(splits: Mapping[str, Split], classes: Sequence[str]) -> Image.Image:
    """Each split gets at least one row."""
    count, rows = _COLUMNS * max(1, _ROWS // len(splits)), []
    for name, split in splits.items():
        tiles = [_tile(name, split, index, classes) for index in _choose(split, count)]
        rows += [tiles[start : start + _COLUMNS] for start in range(0, len(tiles), _COLUMNS)]
    tops = np.cumsum([_GAP, *(max(tile.height for tile in row) + _GAP for row in rows)]).tolist()
    sheet = Image.new("RGB", (_COLUMNS * (_WIDTH + _GAP) + _GAP, tops[-1]), "white")
    for top, row in zip(tops, rows, strict=False):
        for column, tile in enumerate(row):
            sheet.paste(tile, (_GAP + column * (_WIDTH + _GAP), top))
    return sheet


def _choose(split: Split, count: int) -> list[int]:
    """Half of the images show the rarest classes, and the rest are random."""
    _, first, boxes = np.unique(split.truth.labels, return_index=True, return_counts=True)
    rare = split.truth.images[first[np.argsort(boxes, kind="stable")]][: count // 2]
    others = np.random.default_rng(0).permutation(len(split))[:count]
    return sorted(list(dict.fromkeys([*rare.tolist(), *others.tolist()]))[:count])


def _tile(name: str, split: Split, index: int, classes: Sequence[str]) -> Image.Image:
    """Boxes that are ignored in training and scoring are white. The largest are labelled first."""
    path, truth = split.path(index), split.boxes_of(index)
    try:
        whole = Image.fromarray(read_image(path))
    except UserError:  # `check` reports it with the other errors.
        whole, truth = Image.new("RGB", (_WIDTH, _WIDTH // 2), "grey"), truth.take(slice(0))
    scale = _WIDTH / max(whole.size)
    picture = whole.resize([max(1, round(side * scale)) for side in whole.size], reducing_gap=2)
    truth = truth.take(
        np.argsort(-(truth.boxes[:, 2:] - truth.boxes[:, :2]).prod(1), kind="stable")
    )
    draw, boxes, labels = ImageDraw.Draw(picture), truth.boxes * scale, truth.labels.tolist()
    for box, label, difficult in zip(boxes.tolist(), labels, truth.difficult, strict=True):
        draw.rectangle(box, outline="white" if difficult else class_colour(label), width=2)
    names = [[display_name(classes[label], label)] for label in labels]
    draw_labels(picture, boxes, truth.labels, names, _FONT_SIZE)
    caption = text_mask(
        f"{display_name(name, 0)}: {display_name(path.name, index)}", _FONT_SIZE + 2
    )
    tile = ImageOps.expand(picture, (0, caption.height, _WIDTH - picture.width, 0), "white")
    tile.paste((0, 0, 0), (0, 0), caption)
    return tile
