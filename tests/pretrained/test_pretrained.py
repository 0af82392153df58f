import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from lightning import Trainer
from PIL import Image

import cauvis_lit
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, annotation, random_targets, read_json, scenes, weights
from tests.pretrained.models import LABELS, MODELS, save_model
from tests.processes import on_ranks

FAMILIES = "detr", "rt_detr", "d_fine", "rf_detr"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: save_model(kind, tmp_path_factory.mktemp(kind)))


def options(folder, *more):
    """For the shapes, whose classes are disc, square and triangle."""
    data = "--data.root=data/clear", "--trainer.accelerator=cpu", "--model.aliases.disc=disk"
    return f"--model.name={folder}", *data, *more


def settings_for(folder, classes=LABELS):
    return Settings(["pretrained"], [f"--model.name={folder}", f"--data.classes={classes}"])


def their_detections(folder, image):
    """Rows of score, label and clipped box, from the library's own pre- and post-processing."""
    model = transformers.AutoModelForObjectDetection.from_pretrained(folder, use_kernels=False)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    with torch.no_grad():
        output = model(**processor(Image.fromarray(image), return_tensors="pt"))
    (found,) = processor.post_process_object_detection(output, 0, [image.shape[:2]])
    boxes = found["boxes"].numpy().clip(0, image.shape[1::-1] * 2)
    return zip(found["scores"].tolist(), found["labels"].tolist(), boxes, strict=True)


def native_image(kind):
    """An image that needs no interpolation, in which the libraries round differently."""
    return np.array(Image.fromarray(scenes(1)[0]).resize((96 if kind == "detr" else 64, 64)))


@pytest.mark.parametrize("kind", MODELS)
def test_it_detects_what_transformers_does(kind, saved):
    settings, image = settings_for(saved(kind), LABELS[::-1]), native_image(kind)
    inputs = settings.data().pipeline.batch([image])
    boxes, scores, labels = (x[0] for x in settings.module().detector.eval().detect(*inputs))
    theirs = sorted(their_detections(saved(kind), image), key=lambda row: -row[0])
    assert len({round(score, 4) for score, *_ in theirs}) > 5
    for row, (score, label, box) in enumerate(theirs):
        assert (scores[row], 3 - labels[row]) == (pytest.approx(score, abs=1e-5), label)
        np.testing.assert_allclose(boxes[row], box, atol=0.01)


@pytest.mark.parametrize("kind", ["detr", "d_fine"])
def test_a_baseline_keeps_the_scores_of_the_published_model(kind, saved, data, cli):
    printed = cli("validate", "-c", "pretrained", *options(saved(kind), "--out=out"))
    assert "2 of 3 classes: disc (as disk), triangle (as Triangle). It did not know square." in (
        printed.err
    )
    assert "trained on" not in printed.err
    assert read_json(Path("out/metrics.json"))["checkpoint_step"] == 0
    found = cauvis_lit.load("out/baseline.ckpt")(native_image(kind), threshold=0)
    assert "square" not in {item["label"] for item in found}
    names = {1: "triangle", 3: "disc"}
    theirs = [row for row in their_detections(saved(kind), native_image(kind)) if row[1] in names]
    assert theirs
    for score, label, box in theirs:
        expected = {"score": pytest.approx(score, abs=1e-5), "box": pytest.approx(box, abs=0.01)}
        assert expected | {"label": names[label]} in found


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_loss_is_the_models_own_however_a_step_is_divided(kind, saved):
    module = settings_for(saved(kind)).module()
    head, images = module.detector.head, 255 * torch.rand(3, 3, 64, 64)
    head.model.config.num_denoising = 0  # Its noise and its groups depend on the pass,
    head.model.config.weight_loss_ddf = 0.0  # and D-FINE's distillation is a mean over the pass.
    for layer in head.modules():
        if isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = 0.0
    targets = random_targets(2, 0, 5)
    positives = {name: torch.tensor(n) for name, n in head.count_positives(targets).items()}
    whole = module(images, targets, positives)["model"]
    alone = zip(images.split(1), targets.unbind(), strict=True)
    parts = sum(module(*each, positives)["model"] for each in alone)
    torch.testing.assert_close(parts, whole, rtol=1e-4, atol=0)
    torch.testing.assert_close(whole.sum(), module.detector(images, targets).loss)
    assert (whole > 0).all()
    with torch.autocast("cpu", torch.bfloat16):
        assert module(images, targets, positives)["model"].isfinite().all()
    assert module(images * torch.nan, targets, positives)["model"].isnan().all()


@pytest.mark.parametrize("kind", FAMILIES)
def test_known_classes_keep_their_rows_in_every_layer(kind, saved):
    settings = settings_for(saved(kind), ["DISK", "star", "tri_angle"])
    old, resized = settings.initial_weights.state_dict, 0
    for name, new in settings.module().detector.state_dict().items():
        if new.shape != old[name].shape:
            resized += 1
            assert torch.equal(new[[0, 2]], old[name][[3, 1]]), name
            assert torch.equal(new[3:], old[name][4:]), name  # "No object", or denoising's padding.
        else:
            assert torch.equal(new, old[name]), name
    assert resized >= 2


@pytest.mark.parametrize("kind", ["detr", "d_fine"])  # With dropout, and with denoising.
def test_it_resumes_bit_exactly_and_predicts_without_the_original(kind, saved, data, cli):
    shutil.copytree(saved(kind), "model")
    short = "--trainer.max_steps=2", "--trainer.limit_val_batches=0", "--data.batch_size=1"
    fit = "fit", "-c", "pretrained", *options("model", *short)
    assert "knew 2 of 3 classes" in cli(*fit, "--trainer.default_root_dir=unbroken").err
    cli(*fit, "--trainer.default_root_dir=run", "--trainer.max_time=00:00:00:00", status=124)
    shutil.rmtree("model")
    cli(*fit, "--trainer.default_root_dir=run")
    ends = (weights(Path(run, "last.ckpt")) for run in ("run", "unbroken"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert cauvis_lit.load("run/last.ckpt")(scenes(1)[0], threshold=0)
    if kind == "d_fine":
        cli("export", "--ckpt_path=run/last.ckpt", error="cannot be traced for any batch size")


def test_two_ranks_make_the_updates_of_one(saved, data, cli):
    """Images without boxes skip denoising, so a rank can lack the gradient of its embedding."""
    for file in sorted(data.glob("clear/Annotations/clear_train_*"))[2:]:
        file.write_text(annotation())
    argv = options(saved("rt_detr"), "--trainer.max_epochs=1", "--model.optimizer=SGD")
    argv += "--model.lr=0.1", "--model.average_decay=0", "--trainer.limit_val_batches=0"
    cli("fit", "-c", "pretrained", *argv, "--trainer.default_root_dir=one")
    on_ranks(2, "fit", "-c", "pretrained", *argv, "--trainer.default_root_dir=two")
    start = Settings(["pretrained"], argv).module().detector.state_dict()
    one, two = weights(Path("one/last.ckpt")), weights(Path("two/last.ckpt"))
    moved, apart = (torch.cat([(one[k] - x[k]).flatten() for k in one]) for x in (start, two))
    assert apart.norm() < 0.01 * moved.norm()
    assert all(torch.equal(one[name], start[name]) for name in one if "running_" in name)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_a_stock_trainers_checkpoint_serves_the_commands(saved, data, cli):
    shutil.copytree(saved("rf_detr"), "model")
    settings = Settings(["pretrained"], options("model", "--data.image_size=[96, 48]"))
    trainer, module = Trainer(max_steps=1, accelerator="cpu", logger=False), settings.module()
    trainer.fit(module, datamodule=settings.data())
    trainer.save_checkpoint("mine.ckpt")
    rest, backbone = trainer.optimizers[0].param_groups
    assert backbone["params"] == list(module.detector.head.model.model.backbone.parameters())
    assert backbone["lr"] == pytest.approx(0.1 * rest["lr"])
    shutil.rmtree("model")

    again = DetectionModule.load_from_checkpoint("mine.ckpt", configs=["pretrained"])
    assert again.hparams["data"]["image_size"] == [96, 48]
    torch.testing.assert_close(again.state_dict(), module.state_dict(), rtol=0, atol=0)
    cli("validate", "--ckpt_path=mine.ckpt", "--model.name=other", error="model.name is model")
    argv = options("model", "--start_from=mine.ckpt", "--data.classes=[square, star]")
    old, new = module.detector, Settings(["pretrained"], argv).module().detector
    rows = [x.head.model.class_embed.weight for x in (old, new)]
    assert torch.equal(rows[0][1], rows[1][0])


def test_no_code_that_a_model_names_is_run(saved):
    folder = Path(shutil.copytree(saved("rt_detr"), "model"))
    (folder / "mine.py").write_text("open('ran', 'w')")
    classes = "AutoConfig", "AutoModelForObjectDetection", "AutoBackbone"
    code = {"auto_map": dict.fromkeys(classes, "mine.Mine"), "attn_implementation": "./model"}
    config = read_json(folder / "config.json") | code
    config["backbone_config"] |= code
    (folder / "config.json").write_text(json.dumps(config))
    model = settings_for("model").module().detector.head.model
    assert model.config._attn_implementation == "sdpa"
    assert not hasattr(model.config.backbone_config, "auto_map")
    assert not Path("ran").exists()


def test_bad_input_gets_a_clear_message(saved, data, cli):
    folder = Path(shutil.copytree(saved("rf_detr"), "model"))
    fit = "fit", "-c", "pretrained", *options("model")
    cli("validate", "-c", "pretrained", error="model.name: not set")
    cli("fit", "-c", TINY, "--model.name=model", error="--config pretrained")
    cli(*fit, "--model.loss.l1_weight=1", error="its own backbone, neck, head and loss")
    cli(*fit, "--data.image_size=72", error="a multiple of 16")
    cli(*fit, "--data.image_size=16", error="large enough for its 10 queries")
    cli(*fit, "--data.longest_side=96", error="takes no padded images")
    cli(*fit, "--speed.compile=true", error="does not apply")
    cli(*fit, "--model.name=./no/such/folder", error="is not a folder")
    cli("validate", *fit[1:], "--data.classes=[square]", error="knows none of the classes")
    shutil.copy(saved("detr") / "model.safetensors", folder)
    cli(*fit, error="model.name: ")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    cli(*fit, error="has no model.safetensors")
    (folder / "config.json").write_text('{"model_type": "bert"}')
    cli(*fit, error="is of type bert")
    (folder / "config.json").write_text("{")
    cli(*fit, error="cannot load model")
