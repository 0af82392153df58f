"""A trained detector, from images to plain lists of detections."""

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

Picture = str | PathLike[str] | Image.Image | np.ndarray

# Loading seeds the process's random generators and restores them, so only one thread may at a time.
_LOADING = threading.Lock()


class Predictor:
    """The checkpoint's detector on this rank's device. All ranks make theirs together."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, fabric: Fabric) -> None:
        data, self._path, self._fabric = settings.data(), checkpoint.path, fabric
        self.classes, self.pipeline = data.classes, data.pipeline
        self.detector = restore_module(checkpoint, settings).detector.eval()
        settings.speed().apply(self.detector, precision_of(fabric), fabric.device)
        self.detector.to(fabric.device)
        size_inference_passes(self.detector, data, fabric.device, DTYPES[precision_of(fabric)])

    @classmethod
    def load(
        cls, path: str | PathLike[str], words: Sequence[str], configs: Sequence[str]
    ) -> "Predictor":
        checkpoint = Checkpoint.read(Path(path).expanduser())
        with _LOADING:
            settings = settings_of(checkpoint, configs, ["--data.device_batch_size=1", *words])
            fabric = lone_fabric(settings.trainer_arguments())
            with isolate_rng(include_cuda=fabric.device.type == "cuda"):
                return cls(checkpoint, settings, fabric)

    def __call__(self, image: Picture, threshold: float = 0.3) -> list[dict[str, Any]]:
        """Each detection's `label`, `score` and `box` (xyxy in the image's pixels), best first."""
        inputs = self.pipeline.batch([as_rgb(image, self.pipeline.pixel_range)])
        return self.listed(self.detect(inputs), threshold)[0]

    def draw(self, image: Picture, detections: Sequence[dict[str, Any]]) -> Image.Image:
        return draw_detections(as_rgb(image, self.pipeline.pixel_range), detections, self.classes)

    def detect(self, inputs: Inputs) -> BatchDetections:
        """A batch's detections, on the host."""
        with torch.inference_mode(), self._fabric.autocast():
            found = self.detector.detect(*inputs.on(self._fabric.device))
        found = BatchDetections(*(part.cpu() for part in found))
        if not (found.boxes.isfinite().all() and found.scores.isfinite().all()):
            raise UserError(f"{self._path}: its detections are not finite")
        return found

    def listed(self, found: BatchDetections, threshold: float) -> list[list[dict[str, Any]]]:
        """For each image, the detections that reach the threshold."""
        return [
            [
                {"label": self.classes[label], "score": score, "box": box}
                for box, score, label in zip(*row, strict=True)
                if score >= threshold and score > 0  # NMS leaves rows of zeros.
            ]
            for row in zip(*(part.tolist() for part in found), strict=True)
        ]
