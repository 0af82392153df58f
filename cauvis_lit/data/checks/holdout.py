"""Splits a data set into train and val, and recognises that split later."""

import filecmp
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cauvis_lit.data.checks.duplicates import NEAR, nearest, perceptual_hashes, similar_pairs
from cauvis_lit.data.class_names import fold
from cauvis_lit.data.formats.labels import Labels
from cauvis_lit.utils.files import read_bytes

_COPY = 0.9  # The least similarity of an image and its resized or re-encoded copy.
_NO_HASHES = perceptual_hashes([])


class SeenImages(NamedTuple):
    """What a checkpoint records of its data."""

    trained: np.ndarray = _NO_HASHES  # Perceptual hashes, with those of the runs it started from.
    validated: np.ndarray = _NO_HASHES  # Those of its source domain.
    file_ids: np.ndarray = np.zeros(0, np.int64)  # Of its training images, if it made the split.
    complete: bool = True  # False where they had to be inferred, and some may be missing.


def hold_out(labels: Labels, share: float, seed: int, seen: SeenImages) -> np.ndarray:
    """A mask of about this share of the images: at least one, and never all.

    Near-duplicates stay on one side, and what a checkpoint has trained on stays in training.
    Each of these aims is given up only where it would leave too few images to validate on.
    """
    images = list(labels.images)
    hashes, names = perceptual_hashes(images), [_source_name(image) for image in images]
    trained, validated = nearest(hashes, seen.trained)[1], nearest(hashes, seen.validated)[1]
    was_trained = (trained >= _COPY) & (trained >= validated)
    if was_trained.all():
        return hold_out(labels, share, seed, SeenImages())
    was_val = (validated >= _COPY) & ~was_trained
    # Of images that are new to the checkpoint, most must be trained on.
    available = was_val.sum() + share * (~was_val & ~was_trained).sum()
    wanted = max(1, round(min(share * len(images), available)))

    boxes = np.bincount(labels.truth.images, minlength=len(images))
    boxes = boxes / (boxes.mean() or 1)  # In average images' worth.
    ranks = [(not old, _digest(seed, name)) for old, name in zip(was_val, names, strict=True)]
    first: dict[str, int] = {}
    augmented = [
        (first.setdefault(name, index), index)
        for index, name in enumerate(names)
        if ".rf." in images[index]  # Roboflow's augmentations of one photograph.
    ]
    pairs = similar_pairs(images)
    # Where a fixed camera makes most images look alike, only their boxes tell scenes apart.
    biggest = max(_groups(len(images), pairs, len(images)), key=len)
    if 2 * len(alike := set(biggest)) > len(images):
        pairs = [(a, b) for a, b in pairs if a not in alike or _is_same_scene(labels, a, b)]
    pairs = augmented + pairs
    for barred, links, largest in (
        (trained >= NEAR, pairs, len(images)),
        (was_trained, [(a, b) for a, b in pairs if not was_trained[a] | was_trained[b]], wanted),
    ):
        groups = [x for x in _groups(len(images), links, largest) if not barred[x].any()]
        groups.sort(key=lambda group: ranks[group[0]])
        # If val has too few boxes to score on, fuller groups go first.
        fuller = [x for x in groups if len(x) <= boxes[x].sum() <= max(wanted, boxes.max())]
        for favoured in ([], fuller[:1], fuller):
            held = _choose(favoured + groups, labels, wanted)
            if boxes[held].sum() >= wanted / 2:
                break
        if held.sum() >= wanted / 4:
            return held
    return np.arange(len(images)) == min(np.flatnonzero(~was_trained), key=ranks.__getitem__)


def file_ids(images: Iterable[str]) -> np.ndarray:
    """A number for each image, from its name and bytes, so that it survives a move."""
    ids = [int(_digest(_checksum(image), _name(image)), 16) for image in images]
    return np.array(ids, np.int64)


def trained_by_record(record: str, images: Sequence[str]) -> np.ndarray:
    """A mask of the training images of a checkpoint that has only `data.reader.divided`.

    That record holds a seed, the last digest that was held out, and marks of some of the files.
    """
    seed, last, *marks = record.partition("|")[0].split() or ["", ""]
    if {_digest(Path(image).stat().st_size, _name(image)) for image in images}.isdisjoint(marks):
        return np.zeros(len(images), bool)
    copies: dict[str, str] = {}
    names = [copies.setdefault(_checksum(image), _source_name(image)) for image in images]
    keys = names if len(set(names)) > 1 else map(str, range(len(images)))
    return np.array([_digest(seed, key) > last for key in keys])


def sampled_by_record(record: str, images: Iterable[str]) -> Iterator[str]:
    """The images that such a record lists after its bar, as `size:checksum`."""
    checksums = dict(mark.split(":", 1)[::-1] for mark in record.split() if ":" in mark)
    sizes = set(checksums.values())
    alike = (image for image in images if str(Path(image).stat().st_size) in sizes)
    return (image for image in alike if _checksum(image)[:8] in checksums)


def _groups(count: int, pairs: Iterable[tuple[int, int]], largest: int) -> list[list[int]]:
    """The images that the pairs connect. A pair that would make a group too large is skipped."""
    sets = DisjointSet(range(count))
    for a, b in pairs:
        if sets.subset_size(a) + sets.subset_size(b) <= largest:
            sets.merge(a, b)
    return [sorted(group) for group in sets.subsets()]


def _is_same_scene(labels: Labels, *pair: int) -> bool:
    """Whether they are one file, or half the boxes of each overlap their like in the other."""
    if filecmp.cmp(labels.images[pair[0]], labels.images[pair[1]], shallow=False):
        return True
    truth = labels.truth
    a, b = (truth.take(slice(*np.searchsorted(truth.images, [i, i + 1]))) for i in pair)
    first, second = (
        a.boxes[:, None] / np.tile(labels.sizes[pair[0]], 2),
        b.boxes / np.tile(labels.sizes[pair[1]], 2),
    )
    shared = np.minimum(first[..., 2:], second[:, 2:]) - np.maximum(first[..., :2], second[:, :2])
    sides = np.maximum(first[..., 2:] - first[..., :2], second[:, 2:] - second[:, :2])
    touch = (3 * shared > sides).all(2) & (a.labels[:, None] == b.labels)
    return all(2 * touch.any(axis).sum() >= touch.shape[1 - axis] for axis in (0, 1))


def _choose(groups: list[list[int]], labels: Labels, wanted: int) -> np.ndarray:
    """Take groups in order until the count is about right, but never a class's last boxes."""
    truth = labels.truth.take(~labels.truth.difficult)
    classes = np.split(truth.labels, np.searchsorted(truth.images, range(1, len(labels))))
    remaining, held = np.bincount(truth.labels), np.zeros(len(labels), bool)
    count = 0
    for position, group in enumerate(groups + sorted(groups, key=len)):
        limit = 1.25 * wanted - count
        # Making up the exact count would favour stray frames, which are the likeliest to leak.
        if count >= (wanted if len(group) <= limit else 0.75 * wanted):
            break
        if position >= len(groups) and count < wanted / 4:
            limit = max(limit, len(labels) / 2)  # Only large ones are left, so take the smallest.
        if held[group[0]] or len(group) > limit or count + len(group) == len(labels):
            continue
        kinds, boxes = np.unique(np.concatenate([classes[i] for i in group]), return_counts=True)
        if (boxes < remaining[kinds]).all():
            held[group], count = True, count + len(group)
            remaining[kinds] -= boxes
    return held


def _checksum(image: str) -> str:
    return hashlib.sha256(read_bytes(image, 1024)).hexdigest()


def _name(image: str) -> str:
    return fold(Path(image).stem)


def _source_name(image: str) -> str:
    return _name(image).partition(".rf.")[0]


def _digest(prefix: object, name: str) -> str:
    return hashlib.sha256(os.fsencode(f"{prefix} {name}")).hexdigest()[:12]
