"""DETR, DAB-DETR and DN-DETR, each from its config at the smallest size."""

import copy
import functools
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from lightning import Fabric

from cauvis_lit.errors import UserError
from cauvis_lit.heads import DABDETR, DETR
from cauvis_lit.structures import Step, Targets, TrainingBatch
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed.options import Speed
from tests.helpers import random_targets, read_json, weights
from tests.training.speed.test_speed import Stalls

CONFIGS = ["mini_detr", "mini_dab_detr", "mini_dn_detr"]
SMALL = [
    *("--model.backbone.pretrained=false", "--model.neck.dim=32", "--data.image_size=64"),
    *("--model.head.queries=9", "--model.head.hidden=16", "--model.head.heads=2"),
]
RESNET, DROPOUT = "--model.backbone.name=test_resnet", "--model.head.dropout=0.1"
IMAGES = torch.randint(256, (2, 3, 64, 96), generator=torch.Generator().manual_seed(0)).byte()
EXTENTS = torch.tensor([[96, 30], [50, 64]])


@functools.cache
def _built(configs, overrides):
    return Settings(configs, [*SMALL, *overrides]).module()


def small(config, *overrides):
    module = copy.deepcopy(_built((config,), (RESNET, *overrides)))
    with torch.no_grad():  # Otherwise the boxes would not depend on the queries' content.
        module.detector.head.predictor.box[-1].weight.normal_(std=0.1)
    return module


def backward(module, images, targets, extents=None):
    losses = module(images, targets, module.detector.head.count_positives(targets), extents)
    sum(terms.sum() for terms in losses.values()).backward()
    return losses, {name: p.grad for name, p in module.named_parameters() if p.requires_grad}


def take(module, *batches):
    module = copy.deepcopy(module)
    model, optimizer = Fabric(accelerator="cpu").setup(module, module.configure_optimizers())
    return module.take_step(Step(list(batches), 0), model, optimizer)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("layers", [1, 2])
def test_every_weight_has_a_gradient_and_all_is_float32_in_bf16(config, layers):
    for counts in [(0, 0), (2, 40)]:
        module = small(config, f"--model.head.decoder_layers={layers}")
        with torch.autocast("cpu"):
            losses, gradients = backward(module, IMAGES, random_targets(*counts), EXTENTS)
            found = module.detector.detect(IMAGES, EXTENTS, EXTENTS)
        assert all(gradient.isfinite().all() for gradient in gradients.values())
        assert {t.dtype for t in (*losses.values(), *found[:2])} == {torch.float32}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("adapter", [[], ["--model.backbone.adapter=null"]], ids=["cauvis", "bare"])
def test_it_trains_on_a_vits_map(config, adapter):
    vit = "--model.backbone.name=test_vit", "--model.backbone.taps=[1]", *adapter
    module = copy.deepcopy(_built((config, "on_dinov2_small"), vit))
    _, gradients = backward(module, IMAGES[..., :64], random_targets(2, 3))
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert any("adapter" in name and g.any() for name, g in gradients.items()) == (not adapter)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_head_does_not_see_the_padding(config):
    head, level = small(config).detector.head.eval(), torch.randn(1, 32, 4, 6)
    inside = torch.zeros(1, 128, 192, dtype=torch.bool)
    inside[:, :70, :128] = True
    padded, alone = head([level], None, inside), head([level[:, :, :3, :4]])
    torch.testing.assert_close(padded.decoder[:2], alone.decoder[:2])


def test_true_boxes_change_no_matching_query():
    detector = small("mini_dn_detr").detector
    alone, one, other = (
        detector(IMAGES, targets, EXTENTS).decoder[:2]
        for targets in (None, random_targets(3, 1), random_targets(2, 9))
    )
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    torch.testing.assert_close(one, alone)


def test_no_gradient_leads_from_one_group_to_another():
    detector, targets = small("mini_dn_detr").detector, random_targets(3, 2)
    noisy = detector.head.denoiser(targets)
    sources = noisy.content, noisy.anchors.requires_grad_()
    detector.head.denoiser.forward = lambda _: noisy
    logits, boxes, *_ = detector(IMAGES, targets, EXTENTS).denoising
    for group in range(5):
        own = noisy.groups == group
        total = logits[:, :, own].square().sum() + boxes[:, :, own].sum()
        for gradient in torch.autograd.grad(total, sources, retain_graph=True):
            assert torch.equal(gradient.any(-1).any(0), own)


def test_the_softmax_loss_is_a_mean_over_the_whole_step():
    module, both = small("mini_detr").eval(), random_targets(0, 6)
    each = [
        TrainingBatch(IMAGES[[n]], Targets(both.labels[[n]], both.boxes[[n]], [both.counts[n]]), 0)
        for n in (0, 1)
    ]
    together = take(module, TrainingBatch(IMAGES, both, 0))
    torch.testing.assert_close(take(module, *each), together, rtol=1e-4, atol=0)


def test_the_seed_alone_decides_the_dropout_even_when_layers_are_computed_again():
    module = small("mini_detr", DROPOUT)
    batch = TrainingBatch(IMAGES, random_targets(2, 3), 1, EXTENTS)
    assert take(module, batch) == take(module, batch) != take(module, batch._replace(seed=2))
    results = []
    for again in (False, True):
        twin = copy.deepcopy(module)
        Speed(checkpoint_activations=again).apply(twin.detector, "32-true")
        torch.manual_seed(0)
        results.append(backward(twin, IMAGES, batch.targets, EXTENTS))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("config", ["mini_detr", "mini_dn_detr"])
def test_a_pass_waits_for_its_device_once(config, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    inputs = IMAGES.to("meta"), random_targets(2, 3), EXTENTS.to("meta")
    module = small(config).to("meta")
    with Stalls() as stalls:
        backward(module, *inputs)
    assert stalls.copies == ["meta to cpu"]


@pytest.mark.parametrize("config", ["mini_detr", "mini_dn_detr"])
def test_detection_exports_with_any_batch_and_image_size(config):
    detector, free = small(config).detector.eval(), torch.export.Dim.DYNAMIC

    class Detect(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.detector = detector

        def forward(self, *inputs):
            return tuple(self.detector.detect(*inputs))

    shapes = (({0: free, 2: free, 3: free}, {0: free}, {0: free}),)
    example = IMAGES, 2 * EXTENTS, EXTENTS
    program = torch.export.export(Detect(), example, dynamic_shapes=shapes).module()
    extents = torch.tensor([[70, 100], [40, 130], [9, 9]])
    other = torch.randint(256, (3, 3, 130, 70)).byte(), 3 * extents, extents
    torch.testing.assert_close(program(*other), Detect()(*other))


def test_a_run_with_dropout_and_padding_resumes_exactly_and_predicts(data, cli):
    Path("shapes.yaml").write_text(
        "data:\n  root: data\n  classes: [disc, square, triangle]\n  batch_size: 4\n  reader:\n"
        "    class_path: cauvis_lit.data.VOC\n    init_args:\n"
        "      train: clear/ImageSets/Main/train.txt\n"
        "      domains: {clear: clear/ImageSets/Main/test.txt}\n"
    )
    fit = "fit", "-c", "mini_detr", "-c", "shapes.yaml", *SMALL, RESNET, "--trainer.accelerator=cpu"
    fit += ("--model.lr_drop_epochs=[1]",)  # The same rates for both lengths.
    for run, epochs in [("whole", 2), ("parts", 1), ("parts", 2)]:
        cli(*fit, DROPOUT, f"--trainer.default_root_dir={run}", f"--trainer.max_epochs={epochs}")
    whole, parts = (weights(Path(run, "last.ckpt")) for run in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)
    cli("predict", "--ckpt_path=parts/last.ckpt", "--source=data/foggy", "--out=o", "--threshold=0")
    assert len(read_json(Path("o/detections.json"))) == 5 * 9


@pytest.mark.parametrize(
    ("head", "arguments", "message"),
    [
        (DETR, {"channels": [32, 32]}, "reads one map, not 2"),
        (DETR, {"channels": [30], "heads": 2}, "model.neck.dim: 30"),
        (DETR, {"dropout": 1.5}, "model.head.dropout"),
        (DABDETR, {"heads": 5}, "5 does not divide"),
        (DABDETR, {"patterns": -1}, "model.head.patterns"),
        (DABDETR, {"temperature": 0}, "model.head.temperature"),
    ],
)
def test_bad_settings_are_named(head, arguments, message):
    with pytest.raises(UserError, match=message):
        head(**{"channels": [32], "classes": 3} | arguments)


@pytest.mark.parametrize(("config", "count"), [("detr", 41_280_780), ("dab_detr", 43_427_529)])
def test_as_many_weights_train_as_in_mmdetection(config, count):
    with torch.device("meta"):
        module = Settings([config]).module(pretrained=False)
    assert sum(p.numel() for p in module.parameters() if p.requires_grad) == count
