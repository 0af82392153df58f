import torch
from hypothesis import given
from hypothesis import strategies as st

from cauvis_lit.heads import Denoiser
from cauvis_lit.structures import PADDING
from tests.helpers import random_targets


@given(st.lists(st.integers(0, 25), min_size=1, max_size=3))
def test_each_box_has_one_positive_in_each_group_and_shapes_are_few(counts):
    noisy = Denoiser(8, 3, pairs=10)(random_targets(*counts))
    groups = max(1, 10 // max(1, *counts))
    assert noisy.match.shape[1] in (20, 40, 60)
    for match, count in zip(noisy.match, counts, strict=True):
        assert match[match >= 0].tolist() == list(range(count)) * groups
        assert (match != PADDING).sum() == 2 * groups * max(counts)


def test_a_group_is_read_by_itself_alone():
    noisy = Denoiser(8, 3, pairs=5)(random_targets(2))  # Two groups of 4, then 2 of padding.
    expected = torch.block_diag(*(torch.ones(n, n) for n in (4, 4, 2, 3))).bool()
    expected[:, -3:] = True
    assert torch.equal(noisy.attn_mask(3), expected)


def test_true_boxes_do_not_reach_the_matching_queries(module):
    images = torch.randint(256, (2, 3, 48, 48))
    alone = module.detector(images).decoder
    beside = module.detector(images, random_targets(3, 1)).decoder
    torch.testing.assert_close(beside[:2], alone[:2])


def test_a_batch_without_boxes_gives_every_weight_a_gradient(module):
    ones = dict.fromkeys(["decoder", "proposals", "denoising"], 1)
    losses = module(torch.randint(256, (1, 3, 48, 48)), random_targets(0), ones)
    sum(terms.sum() for terms in losses.values()).backward()
    assert not losses["denoising"].any()
    assert all(p.grad.isfinite().all() for p in module.parameters() if p.requires_grad)


@given(st.lists(st.integers(0, 25), min_size=1, max_size=3))
def test_without_far_copies_every_scored_query_has_a_box_nearby(counts):
    targets = random_targets(*counts)
    denoiser = Denoiser(8, 3, box_noise=0.4, far_copies=False, groups=5)
    noisy = denoiser(targets)
    assert noisy.match.shape[1] in (100, 200)
    assert (noisy.match != PADDING).sum() == denoiser.count_positives(targets) == 5 * sum(counts)
    for match, anchors, boxes in zip(noisy.match, noisy.anchors, targets.boxes, strict=True):
        true = boxes[match[match >= 0]]
        limits = 0.4 * torch.cat([true[:, 2:] / 2, true[:, 2:]], 1)  # The paper's.
        assert ((anchors[match >= 0] - true).abs() <= limits + 1e-6).all()
