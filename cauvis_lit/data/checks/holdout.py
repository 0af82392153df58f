"""Splits a data set into train and val, and recognises that split later."""

import filecmp
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy

from cauvis_lit.data.checks.duplicates import NEAR, nearest, perceptual_hashes, similar_pairs
from cauvis_lit.data.class_names import fold
from cauvis_lit.data.formats.labels import Labels
from cauvis_lit.utils.files import read_bytes

_COPY = 0.9  # The minimum similarity of an image and its resized or re-encoded copy.
_NO_HASHES = perceptual_hashes([])


class SeenImages(NamedTuple):
    """What a checkpoint records about its data."""

    trained: np.ndarray = _NO_HASHES  # Perceptual hashes, including those of earlier runs.
    validated: np.ndarray = _NO_HASHES  # The hashes of its source domain.
    file_ids: np.ndarray = np.zeros(0, np.int64)  # Of its training images, if it held out val.
    complete: bool = True  # False if the images had to be inferred, so that some may be missing.


def hold_out(labels: Labels, share: float, seed: int, seen: SeenImages) -> np.ndarray:
    """A mask of about this share of the images: at least one, and never all.

    Near-duplicates stay on one side, and what a checkpoint has trained on stays in training.
    Each of these aims is given up only if it would leave too few images to validate on.
    """
    images, count = list(labels.images), len(labels)
    hashes = perceptual_hashes(images)
    trained, validated = nearest(hashes, seen.trained)[1], nearest(hashes, seen.validated)[1]
    was_trained = (trained >= _COPY) & (trained >= validated)
    if was_trained.all():
        return hold_out(labels, share, seed, SeenImages())
    was_val = (validated >= _COPY) & ~was_trained
    # Most of the images that are new to the checkpoint must be trained on.
    available = was_val.sum() + share * (~was_val & ~was_trained).sum()
    wanted = max(1, round(min(share * count, available)))
    # The checkpoint's own val images are taken first, and the rest in an order set by the seed.
    ranks = [(not was_val[i], _digest(seed, _source_name(images[i]))) for i in range(count)]
    box_counts = np.bincount(labels.truth.images, minlength=count)
    boxes = box_counts / (box_counts.mean() or 1)  # An average image counts as 1.

    pairs = _linked_pairs(labels)
    for barred, links, max_size in (
        (trained >= NEAR, pairs, count),
        (was_trained, [(a, b) for a, b in pairs if not was_trained[a] | was_trained[b]], wanted),
    ):
        groups = [x for x in _groups(count, links, max_size) if not barred[x].any()]
        groups.sort(key=lambda group: ranks[group[0]])
        # If val gets too few boxes to score on, groups with more boxes than average go first.
        dense = [x for x in groups if len(x) <= boxes[x].sum() <= boxes.max(initial=wanted)]
        for favoured in ([], dense[:1], dense):
            held = _choose(favoured + groups, labels, wanted)
            if boxes[held].sum() >= wanted / 2:
                break
        if held.sum() >= wanted / 4:
            return held
    return np.arange(count) == min(np.flatnonzero(~was_trained), key=ranks.__getitem__)


def file_ids(images: Iterable[str]) -> np.ndarray:
    """An id for each image. It depends on the name and the bytes, and so survives a move."""
    ids = [int(_digest(_checksum(image), _name(image)), 16) for image in images]
    return np.array(ids, np.int64)


def trained_by_record(record: str, images: Sequence[str]) -> np.ndarray:
    """A mask of the training images of a checkpoint that has `data.reader.divided`.

    That record holds a seed, the last digest that was held out, and digests of a few files.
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


def _linked_pairs(labels: Labels) -> list[tuple[int, int]]:
    """The pairs of images that belong on one side, the strongest links first."""
    images, first = list(labels.images), dict[str, int]()
    # Roboflow names its augmentations of one photograph NAME.rf.HASH.
    augmented = [
        (first.setdefault(_source_name(x), i), i) for i, x in enumerate(images) if ".rf." in x
    ]
    pairs = similar_pairs(images)
    # If a fixed camera makes most images look alike, only their boxes tell scenes apart.
    largest = max(_groups(len(images), pairs, len(images)), key=len)
    if 2 * len(alike := set(largest)) > len(images):
        pairs = [(a, b) for a, b in pairs if a not in alike or _is_same_scene(labels, a, b)]
    return augmented + pairs


def _groups(count: int, pairs: Iterable[tuple[int, int]], max_size: int) -> list[list[int]]:
    """The images that the pairs connect. A pair that would make a group too large is skipped."""
    sets = scipy.cluster.hierarchy.DisjointSet(range(count))
    for a, b in pairs:
        if sets.subset_size(a) + sets.subset_size(b) <= max_size:
            sets.merge(a, b)
    return [sorted(group) for group in sets.subsets()]


def _is_same_scene(labels: Labels, *pair: int) -> bool:
    """Whether the files are equal, or half of each one's boxes overlap a box of the other."""
    if filecmp.cmp(labels.images[pair[0]], labels.images[pair[1]], shallow=False):
        return True
    truth = labels.truth
    a, b = (truth.take(slice(*np.searchsorted(truth.images, [i, i + 1]))) for i in pair)
    first = a.boxes[:, None] / np.tile(labels.sizes[pair[0]], 2)
    second = b.boxes / np.tile(labels.sizes[pair[1]], 2)
    shared = np.minimum(first[..., 2:], second[:, 2:]) - np.maximum(first[..., :2], second[:, :2])
    sides = np.maximum(first[..., 2:] - first[..., :2], second[:, 2:] - second[:, :2])
    touch = (3 * shared > sides).all(2) & (a.labels[:, None] == b.labels)
    return all(2 * touch.any(axis).sum() >= touch.shape[1 - axis] for axis in (0, 1))


def _choose(groups: list[list[int]], labels: Labels, wanted: int) -> np.ndarray:
    """Takes groups in order until the count is about right, but never a class's last boxes."""
    truth = labels.truth.take(~labels.truth.difficult)
    classes = np.split(truth.labels, np.searchsorted(truth.images, range(1, len(labels))))
    remaining, held = np.bincount(truth.labels), np.zeros(len(labels), bool)
    count = 0
    for position, group in enumerate(groups + sorted(groups, key=len)):
        limit = 1.25 * wanted - count
        # Filling up to the exact count would favour lone frames, which are the likeliest to leak.
        if count >= (wanted if len(group) <= limit else 0.75 * wanted):
            break
        if position >= len(groups) and count < wanted / 4:
            limit = max(limit, len(labels) / 2)  # Only large groups are left.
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
