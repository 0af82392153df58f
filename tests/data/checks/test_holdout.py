from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from cauvis_lit.data.checks import duplicates
from cauvis_lit.data.checks.duplicates import nearest
from cauvis_lit.data.checks.splits import SHARED, remarks
from tests.data.exports import load, put, read


def scene(seed):
    """Wider than a frame, with detail at every scale as in a photograph."""
    random = np.random.default_rng(seed)
    layers = (cv2.resize(random.random((n, 2 * n)), (192, 96)) for n in (4, 8, 16, 32))
    return 64 * sum(layers)


def frame(seed, tick, pan=0.5):
    left = int(tick * pan)
    noise = np.random.default_rng([seed, tick]).normal(0, 2, (96, 96))
    return scene(seed)[:, left : left + 96] + noise


def write(folder, name, image, label=0):
    put(f"{folder}/{name}.jpg", cv2.imencode(".jpg", image.clip(0, 255).astype("u1"))[1].tobytes())
    put(f"{folder}/{name}.txt", f"{label} 0.5 0.5 0.2 0.2")


def with_object(seed, tick):
    image = frame(seed, 0)
    image[30:55, 9 * tick : 9 * tick + 20] = 255
    return image


CHANGES = {
    "slow pan": (frame, False),
    "fast pan": (lambda seed, tick: frame(seed, tick, pan=10), True),
    "moving object": (with_object, True),
    "light": (lambda seed, tick: frame(seed, 0) * (0.5 + tick / 12), False),
    "size": (lambda seed, tick: cv2.resize(frame(seed, 0), (64 + 48 * tick,) * 2), False),
    "mirror": (lambda seed, tick: frame(seed, 0)[:, :: (-1) ** tick], False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_clip_is_on_both_sides(change):
    draw, in_order = CHANGES[change]
    names = np.arange(60) if in_order else np.random.default_rng(0).permutation(60)
    clip_of = {f"frame{name}": number // 6 for number, name in enumerate(names)}
    for number, name in enumerate(clip_of):
        write("d", name, draw(*divmod(number, 6)))
    assert list(Counter(clip_of[name] for name in read()["val"]).values()) == [6, 6]
    assert SHARED not in "".join(remarks(load(), training=True))


@pytest.mark.parametrize(
    ("lengths", "held"), [([10, 10], 10), ([30, 1, 1, 1], 3), ([14, 2, 2, 2], 4), ([12, 12, 1], 13)]
)
def test_few_or_unequal_clips_stay_whole(lengths, held):
    for clip, length in enumerate(lengths):
        for tick in range(length):
            write("d", f"{clip}_{tick}", frame(clip, tick))
    train, val = ({name[0] for name in split} for split in read().values())
    assert (train & val, len(read()["val"])) == (set(), held)


def test_a_single_clip_is_cut_between_frames_and_the_overlap_is_reported():
    for tick in range(30):
        write("d", f"{tick:02}", frame(0, tick, pan=1))
    held = sorted(map(int, read()["val"]))
    assert 4 <= len(held) <= 8
    assert (np.diff(held) > 1).sum() <= 2
    assert SHARED in "".join(remarks(load(), training=True))


def test_a_fixed_cameras_scenes_are_told_apart_by_their_boxes():
    for number in range(20):
        write("d", number, frame(number // 18, number, pan=0))
        put(f"d/{number}.txt", f"0 {0.05 + number // 2 / 10} 0.5 0.05 0.05")
    held = [int(name) // 2 for name in read()["val"]]
    assert list(Counter(held).values()) == [2, 2]


def test_val_has_boxes_to_score():
    for number in range(10):
        write("d", number, frame(number, 0))
        if number > 1:
            put(f"d/{number}.txt", "")
    assert all(any(read(seed=seed)["val"].values()) for seed in range(4))


def test_the_only_clip_of_a_class_is_trained_on():
    for clip in range(5):
        for tick in range(2):
            write("d", f"{clip}_{tick}", frame(clip, tick), label=int(clip == 0))
    assert all("0_0" in read(seed=seed)["train"] for seed in range(12))


def test_near_duplicates_across_given_splits_are_reported():
    for clip in range(6):
        write("d/train", f"a{clip}", frame(clip, 0))
        write("d/val", f"b{clip}", cv2.resize(frame(clip + 4, 2), (300, 300)))
    (line,) = (line for line in remarks(load(), training=True) if SHARED in line)
    assert line.startswith(f"{SHARED}: 2 (first in {Path('d/val/b0.jpg')}")
    assert "d/train/a4.jpg" in line


def test_the_search_compares_few_pairs_and_finds_the_near_ones(monkeypatch):
    random, sizes = np.random.default_rng(0), []
    known = random.integers(256, size=(4000, 32), dtype=np.uint8)
    changed = known ^ np.packbits(random.random((4000, 256)) < 0.08, axis=1)
    compare = duplicates._similarity
    monkeypatch.setattr(duplicates, "_BLOCK", 32)
    monkeypatch.setattr(
        duplicates, "_similarity", lambda a, b: sizes.append(len(a) * len(b)) or compare(a, b)
    )
    assert (nearest(changed, known)[0] == np.arange(4000)).mean() > 0.98
    assert sum(sizes) < 4000**2 / 5
