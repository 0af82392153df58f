"""The module and the data under a stock Trainer."""

import re
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger

import cauvis_lit
from cauvis_lit.cli import main
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.settings import Settings
from cauvis_lit.utils.yaml_files import read_yaml
from tests.data.exports import export
from tests.helpers import TINY, label_own_detections, read_json, weights
from tests.stops import read_log

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")

# The length is the Trainer's: `tiny.yaml` has two epochs, and these runs take three.
RECIPE = (
    "--model.average_decay=0.9",
    "--model.lr_drop_epochs=null",
    "--model.lr_drop_fraction=0.7",
    "--data.photometric=0.5",
)


def settings_for(root, *overrides):
    return Settings([str(TINY)], [f"--data.root={root}", *RECIPE, *overrides])


def fit(settings, ckpt_path=None, **options):
    options = {"max_epochs": 3, "accelerator": "cpu", "logger": False} | options
    trainer, module = Trainer(**options), settings.module()
    trainer.fit(module, datamodule=settings.data(), ckpt_path=ckpt_path)
    return trainer, module


def assert_bit_exact(module, expected):
    torch.testing.assert_close(dict(module.detector.state_dict()), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def command_run(shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("command")
    options = f"--data.root={shapes}", f"--trainer.default_root_dir={run}", "--trainer.max_epochs=3"
    assert main(["fit", "-c", str(TINY), *options, *RECIPE]) == 0
    return run


@pytest.fixture(scope="module")
def stock_run(shapes, tmp_path_factory):
    """The folder and the module. There is a checkpoint of each epoch, and of steps 4 and 8."""
    run = tmp_path_factory.mktemp("stock")
    savers = [
        callbacks.ModelCheckpoint(run, "{epoch}", monitor="clear/map", mode="max", save_top_k=-1),
        callbacks.ModelCheckpoint(run, "{step}", every_n_train_steps=4, save_top_k=-1),
    ]
    return run, fit(settings_for(shapes), callbacks=savers, logger=CSVLogger(run, "logs"))[1]


def test_it_reaches_the_weights_and_the_log_of_the_command(stock_run, command_run):
    run, module = stock_run
    assert_bit_exact(module, weights(command_run / "last.ckpt"))
    assert_bit_exact(module, weights(run / "epoch=2.ckpt"))
    rows = read_log(run)
    assert [float(row["lr"]) for row in rows if row["lr"]] == pytest.approx([1e-3, 1e-3, 1e-4])
    for row, expected in zip(rows, read_log(command_run)[:-1], strict=True):
        assert all(float(cell) == float(expected[key]) for key, cell in row.items() if cell)


def test_loggers_receive_the_hyperparameters(stock_run, data, cli):
    text = (stock_run[0] / "logs/version_0/hparams.yaml").read_text()
    assert all(line in text for line in ("average_decay: 0.9", "- triangle", "queries: 12"))
    logger = "--trainer.logger={class_path: CSVLogger, init_args: {save_dir: mine}}"
    cli("fit", "-c", TINY, logger, "--trainer.max_steps=1", "--trainer.limit_val_batches=1")
    logged = read_yaml(Path("mine/lightning_logs/version_0/hparams.yaml"))
    assert (logged["model"]["lr"], logged["trainer"]["max_steps"]) == (1e-3, 1)


@pytest.mark.parametrize("name", ["epoch=0", "step=4"])
def test_it_resumes_bit_exactly_from_its_own_checkpoint(name, stock_run, shapes):
    run, expected = stock_run
    _, module = fit(settings_for(shapes), run / f"{name}.ckpt", enable_checkpointing=False)
    assert_bit_exact(module, dict(expected.detector.state_dict()))


def test_both_kinds_of_checkpoint_open_in_both_ways(stock_run, command_run, shapes):
    image, found = shapes / "clear/JPEGImages/clear_test_000.jpg", []
    for path in (stock_run[0] / "epoch=2.ckpt", command_run / "last.ckpt"):
        assert_bit_exact(DetectionModule.load_from_checkpoint(path), weights(path))
        found.append(cauvis_lit.load(path)(image, threshold=0))
    assert found[0] == found[1] != []


def test_load_from_checkpoint_runs_no_code_from_the_file(stock_run):
    content = torch.load(stock_run[0] / "epoch=2.ckpt", weights_only=True)
    content["settings"]["model"]["neck"] = {"class_path": "plugin.Neck"}
    torch.save(content, "a.ckpt")
    with pytest.raises(UserError, match=r"it names plugin\.Neck"):
        DetectionModule.load_from_checkpoint("a.ckpt")


def test_validate_returns_the_metrics_and_predict_the_detections(command_run, data, cli):
    best = command_run / "best.ckpt"
    label_own_detections(cli, best, data)
    cli("validate", "--ckpt_path", best, "--data.root=data", "--out=scores")
    expected, settings = read_json(Path("scores/metrics.json")), settings_for(data)
    trainer, module = Trainer(accelerator="cpu", logger=False), settings.module()
    metrics = trainer.validate(module, datamodule=settings.data(), ckpt_path=best)[0]
    assert metrics["clear/ap50"] == pytest.approx(expected["domains"]["clear"]["ap50"])
    assert metrics["mean_all/map"] == pytest.approx(expected["mean_all"]["map"])
    assert metrics["clear/ap50"] > 0

    _, foggy = trainer.predict(module, datamodule=settings.data())
    image = foggy[3][0]
    loaded = cauvis_lit.load(best)(settings.data().domains["foggy"].path(image["index"]), 0)
    assert image["boxes"].tolist() == [item["box"] for item in loaded]
    assert image["scores"].tolist() == [item["score"] for item in loaded]


@pytest.mark.parametrize("monitor", ["clear/ap50_published", "loss"])
def test_early_stopping_monitors_a_metric(monitor, shapes):
    early = callbacks.EarlyStopping(monitor, min_delta=100, patience=1)
    options = {"limit_train_batches": 1, "limit_val_batches": 1, "enable_checkpointing": False}
    assert fit(settings_for(shapes), callbacks=[early], **options)[0].global_step == 2


@pytest.mark.parametrize("scheduler", ["null", "CosineAnnealingLR"])
def test_a_callbacks_learning_rate_is_not_overwritten(scheduler, shapes):
    used = []

    class SetRate(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.global_step == 1:
                trainer.optimizers[0].param_groups[0]["lr"] = 0.0123

        def on_before_optimizer_step(self, trainer, module, optimizer):
            used.append([group["lr"] for group in optimizer.param_groups])

    settings = settings_for(shapes, f"--model.lr_scheduler={scheduler}")
    fit(settings, max_steps=3, limit_val_batches=0, callbacks=[SetRate()])
    assert [head for head, _ in used] == [1e-3, 0.0123, 0.0123]
    assert used[2][1] < used[0][1]  # The other group still follows the schedule.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate_grad_batches": 2}, "set data.batch_size"),
        ({"gradient_clip_val": 1.0}, "set model.clip_norm"),
        ({"overfit_batches": 1}, "reshuffled"),
        ({"precision": "bf16-true"}, "use one of 32-true"),
        ({"callbacks": [callbacks.EMAWeightAveraging()]}, "use model.average_decay"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(options, message, shapes):
    with pytest.raises(UserError, match=rf"trainer\.{next(iter(options))}.*{re.escape(message)}"):
        fit(settings_for(shapes), **options)


def test_other_data_than_the_modules_is_refused(module, shapes):
    trainer = Trainer(accelerator="cpu", max_epochs=1, logger=False)
    with pytest.raises(UserError, match=r"needs datamodule=settings\.data\(\)"):
        trainer.fit(module, train_dataloaders=[1])
    with pytest.raises(UserError, match=r"data\.classes: the module has"):
        trainer.fit(module, datamodule=settings_for(shapes, "--data.classes=[disc]").data())


def test_the_pixel_range_is_measured_and_follows_the_weights(shapes, monkeypatch):
    monkeypatch.setattr("cauvis_lit.data.module.measure_range", lambda _: (7.0, 900.0))
    trainer, _ = fit(settings_for(shapes), max_steps=1, limit_val_batches=1)
    path = trainer.checkpoint_callback.best_model_path
    loaded, new = DetectionModule.load_from_checkpoint(path), settings_for(shapes).module()
    for module, ckpt_path in ((loaded, None), (new, path)):
        data = settings_for(shapes).data()
        trainer.validate(module, datamodule=data, ckpt_path=ckpt_path)
        assert data.pipeline.pixel_range == (7, 900)
    other = settings_for(shapes, "--data.classes=[square, disc, triangle]")
    with pytest.raises(UserError, match="its classes are"):
        trainer.validate(other.module(), datamodule=other.data(), ckpt_path=path)


def test_start_from_applies_without_the_command(trained):
    module = Settings([str(TINY)], [f"--start_from={trained / 'best.ckpt'}"]).module()
    assert_bit_exact(module, weights(trained / "best.ckpt"))


def test_its_checkpoint_keeps_an_automatic_split(cli):
    root = export("voc", "d", all={f"m{n}": [("cat", n, 2, 40, 30)] for n in range(10)})
    settings = settings_for(root, "--data.reader=AnyFormat", "--data.classes=null")
    path = fit(settings, max_epochs=1)[0].checkpoint_callback.best_model_path
    assert Checkpoint.read(Path(path)).settings["data"]["classes"] == ["cat"]
    cli("validate", "--ckpt_path", path, "--out=scores")
    assert read_json(Path("scores/metrics.json"))["domains"]["val"]["images"] == 2


def test_a_trainer_that_fits_again_continues_its_schedule(shapes):
    settings = settings_for(shapes)
    trainer, module = fit(settings, max_epochs=1, limit_val_batches=0, enable_checkpointing=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, datamodule=settings.data())
    assert trainer.optimizers[0].param_groups[0]["steps"] == trainer.global_step == 6


def test_a_trainer_does_not_resume_a_run_of_the_command(command_run, shapes):
    with pytest.raises(UserError, match="Resume a run with `cauvis-lit fit`"):
        fit(settings_for(shapes), command_run / "last.ckpt")
