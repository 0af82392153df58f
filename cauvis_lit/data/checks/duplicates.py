"""Finds images that look nearly the same, such as copies and the frames of one clip."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import scipy

from cauvis_lit.data.images import measure_image, read_image
from cauvis_lit.errors import UserError

NEAR = 0.6  # The minimum similarity of near-duplicates. Unrelated road scenes reach about 0.5.
_SIDE, _FREQUENCIES = 32, 16
_NEIGHBOURS = 0.3  # The minimum similarity or phase correlation of consecutively named images.
_BLOCK, _TREES = 512, 32
_WINDOW = np.outer(np.hanning(_SIDE), np.hanning(_SIDE))


def perceptual_hashes(images: Sequence[str]) -> np.ndarray:
    """The signs of each image's 256 lowest DCT coefficients, as [N, 32] bytes."""
    dcts = (cv2.dct(thumbnail.astype(np.float32)) for thumbnail in _thumbnails(images))
    hashes = [np.packbits(dct[:_FREQUENCIES, :_FREQUENCIES] > 0) for dct in dcts]
    return np.array(hashes, np.uint8).reshape(-1, _FREQUENCIES**2 // 8)


def nearest(hashes: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each hash, the index of the most similar known one, and their similarity from 0 to 1."""
    indices, best = np.zeros(len(hashes), int), np.zeros(len(hashes))
    signs = _signs(np.concatenate([hashes, known]))
    for block in _blocks(signs) if len(known) else ():
        rows, columns = block[block < len(hashes)], block[block >= len(hashes)]
        if len(columns):
            similarity = _similarity(signs[rows], signs[columns])
            better = similarity.max(1) > best[rows]
            indices[rows[better]] = columns[similarity[better].argmax(1)] - len(hashes)
            best[rows[better]] = similarity[better].max(1)
    return indices, best


def similar_pairs(images: Sequence[str]) -> list[tuple[int, int]]:
    """Enough pairs of near-duplicates to connect each group of them, the most similar first."""
    signs, pairs = _signs(perceptual_hashes(images)), dict[tuple[int, int], float]()
    for block in _blocks(signs):
        similarity = np.triu(_similarity(signs[block], signs[block]), 1)
        weights = np.where(similarity >= NEAR, -similarity, 0)
        tree = scipy.sparse.csgraph.minimum_spanning_tree(weights).tocoo()
        for row, column, weight in zip(tree.row, tree.col, tree.data, strict=True):
            pairs[block[row], block[column]] = -weight
    # A moving camera changes the hash quickly, but the frames of a clip are named in order.
    thumbnails = _thumbnails(images)
    padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), image) for image in images]
    order = sorted(range(len(images)), key=padded.__getitem__)
    for a, b in (pair for gap in (1, 2) for pair in zip(order, order[gap:], strict=False)):
        hashed = _similarity(signs[[a]], signs[[b]]).item()
        if max(hashed, _phase_correlation(thumbnails[a], thumbnails[b])) >= _NEIGHBOURS:
            pairs[a, b] = hashed
    return sorted(pairs, key=lambda pair: -pairs[pair])


def _signs(hashes: np.ndarray) -> np.ndarray:
    """[N, 2, 128] of ±1: the even horizontal frequencies, and the odd, which mirroring negates."""
    bits = np.unpackbits(hashes, axis=1).view(np.int8)
    return 2 * np.stack([bits[:, ::2], bits[:, 1::2]], axis=1) - 1


def _similarity(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The correlation of each pair of hashes, with one image mirrored if that fits better."""
    even, odd = (rows[:, k].astype(np.float32) @ columns[:, k].T.astype(np.float32) for k in (0, 1))
    return (even + abs(odd)) / _FREQUENCIES**2


def _blocks(signs: np.ndarray) -> Iterator[np.ndarray]:
    """The leaves of random projection trees. Near-duplicates very likely share at least one."""
    random = np.random.default_rng(0)
    if len(signs) <= 4 * _BLOCK:
        yield np.arange(len(signs))
        return
    pending = [np.arange(len(signs))] * _TREES
    while pending:
        if len(block := pending.pop()) <= _BLOCK:
            yield block
        else:
            side = signs[block, 0].astype(np.float32) @ random.standard_normal(128, np.float32)
            pending += np.array_split(block[side.argsort()], 2)


def _phase_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Is 1 for an image and its shifted copy, and about 0.15 for unrelated images."""
    a, b = np.fft.rfft2([_WINDOW * (image - image.mean()) for image in (first, second)])
    return np.fft.irfft2(a * b.conj() / (abs(a * b) + 1e-9)).max()


def _thumbnails(images: Sequence[str]) -> list[np.ndarray]:
    def read(path: str) -> np.ndarray:
        try:
            status = Path(path).stat()
            return _thumbnail(path, (status.st_ino, status.st_size, status.st_ctime_ns))
        except (OSError, UserError, cv2.error):
            # Noise matches nothing. The error is reported where the image is checked or loaded.
            random = np.random.default_rng(list(os.fsencode(path)))
            return random.integers(256, size=(_SIDE, _SIDE), dtype=np.uint8)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(read, images))


@cache
def _thumbnail(path: str, version: tuple[int, ...]) -> np.ndarray:
    """A grey thumbnail at full contrast. For speed, JPEGs are decoded at an eighth the size."""
    grey = None
    if path.lower().endswith((".jpg", ".jpeg")) and min(measure_image(path)[:2]) >= 8 * _SIDE:
        grey = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_REDUCED_GRAYSCALE_8)
    if grey is None:
        grey = cv2.cvtColor(read_image(Path(path)), cv2.COLOR_RGB2GRAY)
    small = cv2.resize(grey.astype(np.float32), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return cv2.normalize(small, small, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
