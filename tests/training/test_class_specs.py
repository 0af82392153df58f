"""`model.optimizer`, `model.lr_scheduler` and `data.transforms`."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer

import cauvis_lit
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.class_specs import SCHEDULER, ClassSpecs
from cauvis_lit.training.config_files import as_yaml
from cauvis_lit.training.loading import restore_module, settings_of
from cauvis_lit.training.schedule import Schedule, Scheduler
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY
from tests.stops import assert_same_run, read_log

FIT = "fit", "-c", TINY, "--trainer.log_every_n_steps=1", "--trainer.limit_val_batches=1"
ONE_STEP = "--trainer.max_time=00:00:00:00"


def settings(*overrides):
    return Settings([str(TINY)], overrides)


def halve_each_time(count):
    return 0.5**count


def scheduler_for(text, warmup_steps=0):
    """For 3 epochs of 2 steps, and groups with rates of 1 and 0.1."""
    specs = ClassSpecs()
    specs.take_from_argv([f"--model.lr_scheduler={text}"])
    groups = [{"params": [torch.zeros(1)], "lr_scale": x, "lr": x} for x in (1.0, 0.1)]
    optimizer = torch.optim.AdamW(groups, 1.0)
    return Scheduler(optimizer, Schedule(warmup_steps, 1, []), *specs.specs(SCHEDULER), 6, 2)


def rates(scheduler, steps):
    used = []
    for _ in range(steps):
        head, backbone = scheduler.get_last_lr()
        assert backbone == pytest.approx(0.1 * head)
        used.append(head)
        scheduler.optimizer.step()
        scheduler.step()
    return used


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CosineAnnealingLR", [(1 + math.cos(math.pi * n / 6)) / 2 for n in range(6)]),
        ("{class_path: CosineAnnealingLR, T_max: 3}", [1, 1, 0.75, 0.75, 0.25, 0.25]),
        ("{class_path: CosineAnnealingLR, interval: epoch}", [1, 1, 0.75, 0.75, 0.25, 0.25]),
        ("PolynomialLR", [1 - n / 6 for n in range(6)]),
        ("{class_path: MultiStepLR, milestones: [2]}", [1, 1, 1, 1, 0.1, 0.1]),
        ("{class_path: StepLR, step_size: 3, interval: step}", [1, 1, 1, 0.1, 0.1, 0.1]),
        (
            "{class_path: OneCycleLR, pct_start: 0.5, anneal_strategy: linear, div_factor: 2}",
            [0.5, 0.75, 1, 2 / 3, 1 / 3, 0],
        ),
        (
            "{class_path: CyclicLR, base_lr: 0.2, max_lr: 0.6, step_size_up: 2}",
            [0.2, 0.4, 0.6, 0.4, 0.2, 0.4],
        ),
        (
            "{class_path: LambdaLR, lr_lambda: tests.training.test_class_specs.halve_each_time}",
            [1, 1, 0.5, 0.5, 0.25, 0.25],
        ),
        (
            "{class_path: SequentialLR, milestones: [1], schedulers: "
            "[{class_path: ConstantLR, factor: 0.3}, {class_path: ExponentialLR, gamma: 5e-1}]}",
            [0.3, 0.3, 1, 1, 0.5, 0.5],
        ),
        (
            "{class_path: ChainedScheduler, schedulers: [{class_path: ExponentialLR, gamma: 0.5}]}",
            [1, 1, 0.5, 0.5, 0.25, 0.25],
        ),
    ],
    ids=range(11),
)
def test_a_scheduler_gives_its_rates_also_across_a_checkpoint(text, expected):
    first, second = scheduler_for(text), scheduler_for(text)
    used = rates(first, 3)
    torch.save([first.optimizer.state_dict(), first.state_dict()], "state.pt")
    for part, state in zip((second.optimizer, second), torch.load("state.pt"), strict=True):
        part.load_state_dict(state)
    assert used + (rest := rates(second, 3)) == pytest.approx(expected, abs=1e-4)
    assert rest == rates(first, 3)


def test_the_warm_up_applies_to_a_scheduler_too():
    scheduler = scheduler_for("{class_path: ExponentialLR, gamma: 0.5}", warmup_steps=4)
    assert rates(scheduler, 6) == pytest.approx([0.25, 0.5, 0.375, 0.5, 0.25, 0.25])


def test_an_optimiser_gets_the_models_rates_unless_it_has_its_own():
    def groups(*overrides):
        module = settings("--model.optimizer", "SGD", "--model.muon=true", *overrides).module()
        optimizer = module.configure_optimizers()
        assert type(optimizer) is torch.optim.SGD
        return [(g["lr"], g["weight_decay"], g["momentum"]) for g in optimizer.param_groups]

    assert groups("--model.optimizer.momentum=0.9") == [(1e-3, 1e-4, 0.9), (1e-4, 1e-4, 0.9)]
    own = "--model.optimizer.init_args.lr=1", "--model.optimizer.weight_decay=1e-2"
    assert groups(*own) == [(1, 0.01, 0), (0.1, 0.01, 0)]


def test_later_settings_change_arguments_and_append_transforms():
    Path("a.yaml").write_text(
        "model: {optimizer: {class_path: torch.optim.SGD, init_args: {momentum: 0.9}}}\n"
        "data: {transforms: [{class_path: albumentations.Blur}]}"
    )
    Path("b.yaml").write_text("model.optimizer.nesterov: true\ndata: {transforms+: [Affine]}")
    values = Settings([str(TINY), "a.yaml", "b.yaml"], ["--data.transforms.rotate=[-5, 5]"]).values
    assert values["model"]["optimizer"]["init_args"] == {"momentum": 0.9, "nesterov": True}
    assert values["data"]["transforms"] == [
        {"class_path": "albumentations.Blur", "init_args": {}},
        {"class_path": "albumentations.Affine", "init_args": {"rotate": [-5, 5]}},
    ]
    Path("config.yaml").write_text(as_yaml(values))
    assert Settings(["config.yaml"]).values == values
    other = Settings(["config.yaml"], ["--model.optimizer=Adam"]).values["model"]["optimizer"]
    assert other == {"class_path": "torch.optim.Adam", "init_args": {}}


@pytest.mark.parametrize(
    "transform",
    [
        "{class_path: Affine, translate_px: [-9, 9], scale: [0.7, 1], p: 1}",
        "{class_path: RandomCrop, height: 50, width: 70}",
        "{class_path: OneOf, p: 1, transforms: [{class_path: VerticalFlip}, {class_path: D4}]}",
    ],
)
def test_geometric_transforms_move_the_boxes(transform, data):
    pipeline = settings(f"--data.transforms+={transform}").data().training_steps().pipeline
    image, box, boxes = np.zeros((60, 90, 3), np.uint8), np.float32([[10, 8, 45, 30]]), set()
    image[8:30, 10:45] = 255
    for seed in range(8):
        pixels, [[x, y, width, height]], _ = pipeline.augment(image, box, np.array([1]), seed)
        rows, columns = torch.nonzero(pixels[0] > 127).T
        painted = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        corners = torch.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
        assert (corners * 48 - painted).abs().max() < 1.5
        boxes.add(tuple(painted.tolist()))
    assert len(boxes) > 2


@pytest.mark.parametrize(
    ("scheduler", "last_rate"),
    [
        ("OneCycleLR", 4e-9),
        ("{class_path: ReduceLROnPlateau, patience: 0, threshold: 9, threshold_mode: abs}", 1e-4),
    ],
)
def test_a_run_resumes_bit_exactly_with_all_three(scheduler, last_rate, data, cli):
    fit = *FIT, "--trainer.max_epochs=3", "--trainer.limit_train_batches=2"
    fit += "--model.optimizer={class_path: SGD, momentum: 0.9}", f"--model.lr_scheduler={scheduler}"
    fit += ("--data.transforms=[{class_path: Affine, rotate: [-9, 9]}, GaussNoise]",)
    cli(*fit, "--trainer.default_root_dir=whole")
    fit += ("--trainer.default_root_dir=run",)
    for _ in range(2):  # The second stop is just before a validation.
        cli(*fit, ONE_STEP, status=124)
    cli(*fit, "--model.optimizer.nesterov=true", error="model.optimizer was")
    cli(*fit, "--data.transforms=[]", error="data.transforms was")
    if scheduler == "OneCycleLR":
        cli(*fit, "--trainer.max_epochs=4", error="trainer.max_epochs was 3")
    cli(*fit, ONE_STEP, "--data.num_workers=1", status=124)
    cli(*fit)
    assert_same_run(Path("run"), Path("whole"))
    logged = [float(row["lr"]) for row in read_log(Path("run")) if row["lr"]]
    assert logged[-1] == pytest.approx(last_rate)


def test_an_optimiser_that_is_not_fused_clips_unscaled_gradients_in_float16(data, cli):
    moved = []
    for precision in ("16", "32"):
        sgd = "--model.optimizer=SGD", "--model.weight_decay=0", "--model.lr=1"
        run = f"--trainer.precision={precision}", f"--trainer.default_root_dir=run{precision}"
        cli(*FIT, *sgd, *run, "--trainer.max_steps=1", "--model.backbone_lr_scale=1")
        after = Checkpoint.read(Path(f"run{precision}/last.ckpt")).state_dict
        before = settings().module().detector.named_parameters()
        moved.append(torch.cat([(after[n] - p).flatten() for n, p in before if p.requires_grad]))
    assert [step.norm().item() for step in moved] == pytest.approx([0.1, 0.1], rel=1e-2)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.optimizer=Adamw", "torch.optim has no Adamw; did you mean AdamW?"),
        ("model.optimizer=sgd", "torch.optim has no sgd; did you mean SGD?"),
        ("model.optimizer={class_path: SGD, momentun: 1}", "did you mean momentum?"),
        ("model.optimizer={class_path: SGD, momentum: -1}", "SGD: Invalid momentum"),
        ("model.optimizer.momentum=1", "model.optimizer: name its class first"),
        ("model.optimizer=torch.nn.Linear", "is not a subclass of torch.optim.Optimizer"),
        ("model.lr_scheduler=StepLR", "step_size"),
        ("model.lr_scheduler={class_path: LinearLR, interval: day}", "neither step nor epoch"),
        ("model.lr_scheduler={class_path: ReduceLROnPlateau, monitor: clear/mapp}", "clear/map?"),
        ("data.transforms={class_path: Affine, rotat: 1}", "has no argument rotat"),
        ("data.transforms=Normalize", "must give uint8 RGB arrays"),
        ("data.transforms={class_path: RandomCrop, height: 999, width: 9}", "CropSizeError on a"),
        ("data.transforms=[3]", "data.transforms: expected a class name"),
    ],
)
def test_a_bad_one_is_named_with_its_cause(option, message, shapes, cli):
    cli(*FIT, f"--data.root={shapes}", "--trainer.max_steps=1", f"--{option}", error=message)


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        ("model", "optimizer", {"class_path": "plugin.Mine"}),
        ("model", "optimizer.class_path", "plugin.Mine"),
        ("model", "lr_scheduler", {"class_path": "LambdaLR", "lr_lambda": "plugin.Mine"}),
        (
            "data",
            "transforms",
            [{"class_path": "OneOf", "transforms": [{"class_path": "plugin.Mine"}]}],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_a_checkpoint_cannot_import_code_through_them(group, name, value, trained, monkeypatch):
    Path("plugin.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    checkpoint = Checkpoint.read(trained / "best.ckpt")
    checkpoint.path, checkpoint.settings[group][name] = Path("a.ckpt"), value
    checkpoint.write()
    assert cauvis_lit.load("a.ckpt").classes  # Detecting needs none of the three.
    loaded = settings_of(checkpoint)
    trainer = Trainer(accelerator="cpu", max_steps=1, logger=False, num_sanity_val_steps=0)
    with pytest.raises(UserError, match=re.escape("the checkpoint names plugin.Mine")):
        trainer.fit(restore_module(checkpoint, loaded), datamodule=loaded.data())
    assert not Path("ran").exists()
