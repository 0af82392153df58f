"""`predict`: detect objects in images and videos, draw them, and list them in `detections.json`."""

from argparse import Namespace

from cauvis_lit.data.checks.problems import printable
from cauvis_lit.distributed.launch import build_fabric, launch
from cauvis_lit.errors import UserError
from cauvis_lit.inference.coco_results import CocoResults
from cauvis_lit.inference.prediction import Prediction
from cauvis_lit.inference.predictor import Predictor
from cauvis_lit.inference.sources import find_sources, is_video
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import settings_of
from cauvis_lit.utils.console import err


def run(arguments: Namespace, overrides: list[str]) -> None:
    if not 0 <= (arguments.threshold or 0) <= 1:
        raise UserError(f"--threshold: {arguments.threshold} is not from 0 to 1")
    files, warnings = find_sources(arguments.source, arguments.out)
    checkpoint = Checkpoint.read(arguments.ckpt_path)
    settings = settings_of(checkpoint, arguments.config, overrides)
    coco = None
    if arguments.coco:
        if video := next(filter(is_video, files.values()), None):
            raise UserError(f"{video}: --coco is for images, and this is a video")
        labels = None if arguments.coco is True else arguments.coco
        coco = CocoResults(list(files), settings.data().classes, labels)
    fabric = build_fabric(settings.trainer_arguments())
    launch(fabric)
    for line in warnings if fabric.is_global_zero else ():
        err.print(printable(line))
    predictor, draw = Predictor(checkpoint, settings, fabric), not arguments.no_pictures
    if arguments.threshold is not None:
        predictor.threshold = arguments.threshold
    Prediction(predictor, arguments.out, draw, coco).run(files)
