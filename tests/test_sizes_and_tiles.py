from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer

import cauvis_lit
from cauvis_lit.data.sampler import Share
from cauvis_lit.layers.tiles import merge_tiles
from cauvis_lit.sizes import tile_windows
from cauvis_lit.structures import BatchDetections
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, read_json, scenes
from tests.stops import assert_same_run

WIDE_TILES = "--data.image_size=[80,48]", "--data.tile_size=[240,160]", "--data.mosaic=0.5"


def test_a_run_on_wide_tiles_resumes_scores_and_detects_in_the_whole_image(cli, data):
    fit = "fit", "-c", TINY, *WIDE_TILES, "--trainer.max_epochs=1", "--model.max_detections=50"
    cli(*fit, "--trainer.default_root_dir=whole")
    cli(*fit, "--trainer.max_time=00:00:00:00", status=124)
    cli(*fit)
    assert_same_run(Path("checkpoints/tiny"), Path("whole"))
    assert read_json(Path("whole/metrics.json"))["domains"]["foggy"]["images"] == 5
    robustness = "robustness", "--ckpt_path=whole/best.ckpt", "--corruptions=fog"
    cli(*robustness, "--severities=1")
    cli(*robustness, "--severities=2")
    cli(*robustness, "--data.tile_size=null", error="made with different data.tile_size")

    detector, image = cauvis_lit.load("whole/best.ckpt"), np.tile(scenes(1)[0], (2, 2, 1))
    windows = tile_windows(image.shape[1::-1], (240, 160))
    untiled = cauvis_lit.load("whole/best.ckpt", "--data.tile_size=null")
    tiles = [image[top:bottom, left:right] for left, top, right, bottom in windows]
    expected = merge_tiles(untiled.detect(untiled.pipeline.batch(tiles)), windows, 50)
    both = detector.detect(detector.pipeline.batch([image[:50, :70], image]))
    torch.testing.assert_close(BatchDetections(*(x[1:] for x in both)), expected, atol=0.01, rtol=0)
    assert both.boxes[0].max() <= 70 < 240 < both.boxes[1].max()


@pytest.mark.parametrize("mosaic", [0, 1])
def test_training_shows_objects_at_the_scale_of_a_tile(data, mosaic):
    def mean_side(*flags):
        detection_data = Settings([str(TINY)], [f"--data.mosaic={mosaic}", *flags]).data()
        steps = detection_data.training_steps()
        batches = [steps[Share([list(range(9))], n, False)].batches[0] for n in range(6)]
        sides = torch.cat([batch.targets.boxes[..., 2:].flatten() for batch in batches])
        return sides[sides > 0].mean()

    assert 1.3 < mean_side("--data.tile_size=128") / mean_side() < 2.5


def test_a_stock_trainer_takes_a_rectangular_size_and_tiles(data):
    settings = Settings([str(TINY)], WIDE_TILES)
    trainer = Trainer(max_steps=1, logger=False, enable_checkpointing=False, limit_val_batches=1)
    trainer.fit(module := settings.module(), datamodule=settings.data())
    (image,) = trainer.predict(module, datamodule=settings.data())[0][0]
    assert image["boxes"].max() > 240


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--data.image_size=[80,50]"], "50 is not a multiple of 16"),
        (["--data.image_size=[80,0]"], "data.image_size"),
        (["--data.image_size=[80,48]", "--data.longest_side=96"], "must be one number"),
        (["--data.tile_size=8"], "data.tile_size: a side must be 32"),
        (["--model.max_detections=0"], "model.max_detections"),
    ],
)
def test_sizes_that_cannot_work_are_refused(cli, data, flags, error):
    cli("fit", "-c", TINY, *flags, error=error)
