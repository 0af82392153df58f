"""A trained detector that takes images and returns plain lists of detections."""

import threading
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Fabric
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image

from cauvis_lit.data.images import as_rgb
from cauvis_lit.distributed.launch import lone_fabric, precision_of
from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.errors import UserError
from cauvis_lit.structures import BatchDetections, Inputs
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import restore_module, settings_of
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed.pass_size import size_inference_passes
from cauvis_lit.visualization.drawing import draw_detections

ImageLike = str | PathLike[str] | Image.Image | np.ndarray
Detection = dict[str, Any]  # `label`, `score`, and `box` as xyxy in the image's pixels.

# Loading seeds the global random generators and then restores them, so threads must take turns.
_LOADING = threading.Lock()


class Predictor:
    """The checkpoint's detector on this rank's device. All ranks must create theirs together."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, fabric: Fabric) -> None:
        self.data, self.fabric, self._path = settings.data(), fabric, checkpoint.path
        self.classes, self.pipeline = self.data.classes, self.data.pipeline
        self.detector = restore_module(checkpoint, settings).detector.eval()
        settings.speed().apply(self.detector, precision_of(fabric), fabric.device)
        self.detector.to(fabric.device)
        size_inference_passes(self.detector, self.data, fabric.device, DTYPES[precision_of(fabric)])

    @classmethod
    def load(
        cls, path: str | PathLike[str], overrides: Sequence[str], configs: Sequence[str]
    ) -> "Predictor":
        checkpoint = Checkpoint.read(Path(path).expanduser())
        with _LOADING:
            settings = settings_of(checkpoint, configs, ["--data.device_batch_size=1", *overrides])
            fabric = lone_fabric(settings.trainer_arguments())
            with isolate_rng(include_cuda=fabric.device.type == "cuda"):
                return cls(checkpoint, settings, fabric)

    def __call__(self, image: ImageLike, threshold: float = 0.3) -> list[Detection]:
        """Each detection's `label`, `score` and `box` (xyxy in pixels), by falling score."""
        inputs = self.pipeline.batch([as_rgb(image, self.pipeline.pixel_range)])
        return self.detect_as_lists(inputs, threshold)[0]

    def draw(self, image: ImageLike, detections: Sequence[Detection]) -> Image.Image:
        return draw_detections(as_rgb(image, self.pipeline.pixel_range), detections, self.classes)

    def detect(self, inputs: Inputs) -> BatchDetections:
        """A batch's detections, on the CPU."""
        with torch.inference_mode(), self.fabric.autocast():
            detections = self.detector.detect(*inputs.on(self.fabric.device))
        detections = BatchDetections(*(part.cpu() for part in detections))
        if not (detections.boxes.isfinite().all() and detections.scores.isfinite().all()):
            raise UserError(f"{self._path}: its detections are not finite")
        return detections

    def detect_as_lists(self, inputs: Inputs, threshold: float) -> list[list[Detection]]:
        """For each image, the detections that reach the threshold."""
        return [
            [
                {"label": self.classes[label], "score": score, "box": box}
                for box, score, label in zip(*row, strict=True)
                if score >= threshold and score > 0  # NMS leaves rows of zeros.
            ]
            for row in zip(*(part.tolist() for part in self.detect(inputs)), strict=True)
        ]
