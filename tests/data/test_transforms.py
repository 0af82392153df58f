from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_convert, masks_to_boxes

from cauvis_lit.data.transforms import Pipeline, albumentations
from cauvis_lit.errors import UserError
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY

NO_BOXES = np.zeros((0, 4), np.float32), np.zeros(0, int)


def grey(height, width):
    return np.full((height, width, 3), 7, np.uint8)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_the_aspect_is_kept_and_one_limit_is_reached(height, width):
    shape = Pipeline(800, longest_side=1333).resized_shape(height, width)
    scale = min(800 / min(height, width), 1333 / max(height, width))
    assert shape == pytest.approx((height * scale, width * scale), abs=1)
    assert min(shape) == 800 or max(shape) == 1333
    assert min(shape) >= 1


def test_a_batch_is_padded_at_the_right_and_the_bottom():
    images, sizes, extents, _ = Pipeline(20, longest_side=40).batch([grey(10, 15), grey(100, 25)])
    assert sizes.tolist() == [[15, 10], [25, 100]]
    assert extents.tolist() == [[30, 20], [10, 40]]
    expected = torch.zeros(2, 3, 40, 30, dtype=torch.uint8)
    expected[0, :, :20] = expected[1, :, :, :10] = 7
    assert torch.equal(images, expected)


def test_a_stretched_batch_has_no_extents():
    images, _, extents, _ = Pipeline(20).batch([grey(10, 15), grey(100, 25)])
    assert (images.shape, extents) == ((2, 3, 20, 20), None)


@pytest.mark.parametrize("longest_side", [None, 333])
@given(seed=st.integers(0, 2**32 - 1))
def test_a_box_follows_its_object_through_crop_resize_and_flip(longest_side, seed):
    image = grey(300, 400)
    image[90:200, 130:290] = 255
    pipeline, box = Pipeline(200, 0.5, longest_side, True), np.float32([[130, 90, 290, 200]])
    pixels, boxes, _ = pipeline.augment(image, box, np.array([1]), seed)
    corners = box_convert(boxes, "cxcywh", "xyxy") * torch.tensor(pixels.shape[:0:-1] * 2)
    drawn = masks_to_boxes(pixels[:1] > 128) + torch.tensor([0, 0, 1, 1])
    torch.testing.assert_close(corners, drawn, rtol=0, atol=1)
    assert torch.equal(pipeline.augment(image, box, np.array([1]), seed)[0], pixels)


def test_multi_scale_draws_the_papers_sides_and_crops_half_of_the_images():
    pipeline = Pipeline(200, longest_side=333, multi_scale=True)
    shapes = [pipeline.augment(grey(90, 120), *NO_BOXES, n)[0].shape[1:] for n in range(200)]
    assert {4 * min(shape) for shape in shapes} == set(range(480, 801, 32))
    assert 75 < sum(width == height * 4 // 3 for height, width in shapes) < 125


@given(st.integers(1, 9), st.sampled_from([1, 2, 3, 7, 900]), st.integers(0, 99))
def test_no_image_is_too_small_or_too_thin_to_augment(height, width, seed):
    pipeline = Pipeline(32, longest_side=64, multi_scale=True)
    assert pipeline.augment(grey(height, width), *NO_BOXES, seed)[0].numel()


def test_the_augmentations_are_drawn_independently(monkeypatch):
    applied = set()

    def note(self, params, **data):
        applied.add(type(self).__name__.replace("Motion", "Gaussian"))
        return data

    monkeypatch.setattr(albumentations.BasicTransform, "apply_with_params", note)
    pipeline, samples = Pipeline(8, 0.5, photometric=0.5), []
    for seed in range(1000):
        applied = set()
        pipeline.augment(grey(8, 8), *NO_BOXES, seed)
        samples.append(applied)

    joint = Counter(("HorizontalFlip" in item, "ColorJitter" in item) for item in samples)
    assert list(joint.values()) == pytest.approx([250] * 4, abs=45)
    changed = [item for item in samples if "ColorJitter" in item]
    chances = {"HorizontalFlip": 0.5, "RandomGamma": 0.5, "PlasmaBrightnessContrast": 0.4}
    chances |= {"GaussianBlur": 0.3, "GaussNoise": 0.2}
    for names in (*combinations(chances, 1), *combinations(chances, 2)):
        frequency = np.mean([item.issuperset(names) for item in changed])
        assert frequency == pytest.approx(np.prod([chances[name] for name in names]), abs=0.06)


def test_the_longest_side_is_checked():
    with pytest.raises(UserError, match="longest_side: 47 is under"):
        Settings([str(TINY)], ["--data.longest_side=47"]).data()


def test_a_detector_for_squares_refuses_padding(data, cli):
    cli("fit", "-c", TINY, "--data.longest_side=64", error="FrozenViT takes images of one size")
