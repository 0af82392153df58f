from pathlib import Path

import pytest
import torch
from torchvision.ops import batched_nms, box_iou

import cauvis_lit
from cauvis_lit.errors import UserError
from cauvis_lit.layers.nms import suppress_duplicates
from cauvis_lit.structures import BatchDetections
from cauvis_lit.training.callbacks.evaluation import by_image, join_images
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import PACKAGED, read_config
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, scenes


def crowd(images, count, classes):
    corners = 30 * torch.rand(images, count, 2)
    boxes = torch.cat([corners, corners + 30 + 10 * torch.rand(images, count, 2)], -1)
    scores = torch.rand(images, count).sort(descending=True).values
    return BatchDetections(boxes, scores, torch.randint(classes, (images, count)))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("count", "classes", "iou"), [(300, 1, 0.6), (300, 7, 0.4), (1, 1, 0.6)])
def test_it_keeps_what_torchvision_keeps_and_fills_up_with_zeros(count, classes, iou, half):
    found = crowd(4, count, classes)
    with torch.autocast("cpu", enabled=half):
        result = suppress_duplicates(found, iou)
    for image in range(4):
        kept = batched_nms(*(part[image] for part in found), iou)
        for before, after in zip(found, result, strict=True):
            torch.testing.assert_close(after[image, : len(kept)], before[image, kept])
            assert not after[image, len(kept) :].any()


@pytest.mark.parametrize(("count", "kept"), [(3, 2), (16, 8), (40, 8)])
def test_a_removed_box_removes_no_other_and_a_long_chain_leaves_no_duplicate(count, kept):
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(count)[:, None] * torch.tensor([2, 0] * 2)
    chain = BatchDetections(boxes[None], torch.linspace(1, 0.1, count)[None], torch.zeros(1, count))
    result = suppress_duplicates(chain, 0.6)
    assert torch.equal(result.boxes[result.scores > 0], boxes[::2][:kept])


def test_scores_that_are_not_finite_stay_so():
    found = crowd(1, 9, 1)
    assert (
        suppress_duplicates(found._replace(scores=found.scores * torch.nan), 0.6)
        .scores.isnan()
        .all()
    )


def test_empty_rows_are_not_scored(data):
    found = suppress_duplicates(crowd(2, 50, 1), 0.6)
    rows, _ = join_images(by_image(found, [0, 3]), Settings([str(TINY)]).data().domains["clear"])
    first, second = found.scores.count_nonzero(1).tolist()
    assert rows.images.tolist() == [0] * first + [3] * second
    assert first + second < 100


def test_no_config_but_the_stronger_recipes_turns_it_on():
    texts = {path.stem: str(read_config(path)) for path in PACKAGED.glob("*.yaml")}
    keys = "nms_iou", "iou_power", "cell_matches"
    on = {name for name, text in texts.items() if any(key in text for key in keys)}
    assert on == {
        "custom_quick",
        "custom_small",
        "custom_base",
        "custom_large",
        "demo",
        "mini_plus",
        "sdgod_plus",
    }


@pytest.mark.parametrize(
    ("words", "iou"),
    [
        ([], 1),
        (["--model.head.cell_matches=4"], 0.6),
        (["--model.head.cell_matches=4", "--model.nms_iou=1"], 1),
        (["--model.nms_iou=0.7"], 0.7),
    ],
)
def test_the_default_follows_the_recipe(words, iou):
    assert Settings([str(TINY)], words).module().detector.nms_iou == iou


@pytest.mark.parametrize("iou", [0, 60])
def test_the_threshold_is_checked(iou):
    with pytest.raises(UserError, match=rf"model\.nms_iou: {iou}"):
        Settings([str(TINY)], [f"--model.nms_iou={iou}"]).module()


def test_a_checkpoint_without_the_setting_gives_no_duplicates():
    settings = Settings([str(TINY)], ["--model.loss.focal.iou_power=0.75"])
    detector, values = settings.module().detector, settings.as_dict()
    for name, bias in detector.head.named_parameters():
        if name.endswith("bias") and bias.shape == (4,):
            bias.data[2:] = 1.5  # The boxes become so large that they overlap.
    del values["model"]["nms_iou"]
    Checkpoint.of(detector, values, Path("a.ckpt")).write()

    def duplicates(*words):
        found = cauvis_lit.load("a.ckpt", *words)(scenes(1)[0], threshold=0)
        assert min(item["score"] for item in found) > 0
        boxes = torch.tensor([item["box"] for item in found if item["label"] == "disc"])
        return (box_iou(boxes, boxes) > 0.6).triu(1).sum()

    assert duplicates() == 0 < duplicates("--model.nms_iou=1")
