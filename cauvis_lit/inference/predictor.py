"""A trained detector that takes images and returns their detections."""

import reprlib
import threading
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Fabric
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image
from torch import Tensor

from cauvis_lit.backbone.folding import fold
from cauvis_lit.data.images import as_rgb
from cauvis_lit.distributed.launch import lone_fabric, precision_of
from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.errors import UserError
from cauvis_lit.evaluation.analysis import DEFAULT_THRESHOLD
from cauvis_lit.inference.results import Detection, Result
from cauvis_lit.structures import BatchDetections, Inputs
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import restore_module, settings_of
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed.pass_size import size_inference_passes
from cauvis_lit.visualization.drawing import draw_detections

ImageLike = str | PathLike[str] | Image.Image | np.ndarray | Tensor

# Loading seeds the global random generators and then restores them, so threads must take turns.
_LOADING = threading.Lock()


class Predictor:
    """The checkpoint's detector on this rank's device. All ranks must create theirs together."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, fabric: Fabric) -> None:
        self.data, self.fabric, self.path = settings.data(), fabric, checkpoint.path
        self.classes, self.pipeline = self.data.classes, self.data.pipeline
        self.threshold = DEFAULT_THRESHOLD if checkpoint.threshold is None else checkpoint.threshold
        self.detector = restore_module(checkpoint, settings).detector.eval()
        fold(self.detector.backbone)
        settings.speed().apply(self.detector, precision_of(fabric), fabric.device)
        # Frozen only now, because `Speed` rounds frozen layers, and the box heads need float32.
        self.detector.requires_grad_(False).to(fabric.device)
        size_inference_passes(self.detector, self.data, fabric.device, DTYPES[precision_of(fabric)])

    @classmethod
    def load(
        cls, path: str | PathLike[str], overrides: Sequence[str], configs: Sequence[str]
    ) -> "Predictor":
        checkpoint = Checkpoint.read(Path(path).expanduser())
        with _LOADING:
            settings = settings_of(checkpoint, configs, ["--data.device_batch_size=4", *overrides])
            fabric = lone_fabric(settings.trainer_arguments())
            with isolate_rng(include_cuda=fabric.device.type == "cuda"):
                return cls(checkpoint, settings, fabric)

    def __call__(
        self, images: ImageLike | Iterable[ImageLike], threshold: float | None = None
    ) -> Any:
        """A `Result` for one image, or a list of them for a list of images or a 4D batch.

        Args:
            images: Each is a path, a PIL image, an RGB array [H, W, 3] or a tensor [3, H, W].
            threshold: The lowest score to keep. The default is `self.threshold`.
        """
        threshold = self.threshold if threshold is None else threshold
        if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise UserError(f"threshold: a score from 0 to 1, not {reprlib.repr(threshold)}")
        is_batch = getattr(images, "ndim", 4) == 4 and not isinstance(images, str | bytes)
        if not (is_batch and isinstance(images, Iterable)):
            return self([images], threshold)[0]
        results = []
        # Padding an image to another's shape would change its detections.
        shape = lambda image: self.pipeline.resized_shape(*image.shape[:2])  # noqa: E731
        for _, alike in groupby(map(self._as_rgb, images), shape):
            while batch := list(islice(alike, self.data.device_batch_size)):
                results += self.results_of(self.pipeline.batch(batch), threshold)
        return results

    def draw(self, image: ImageLike, detections: Sequence[Detection]) -> Image.Image:
        return draw_detections(self._as_rgb(image), detections, self.classes)

    def detect(self, inputs: Inputs) -> BatchDetections:
        """A batch's detections, on the CPU."""
        with torch.inference_mode(), self.fabric.autocast():
            detections = self.detector.detect(*inputs.on(self.fabric.device))
        detections = BatchDetections(*(part.cpu() for part in detections))
        if not (detections.boxes.isfinite().all() and detections.scores.isfinite().all()):
            raise UserError(f"{self.path}: its detections are not finite")
        return detections

    def results_of(self, inputs: Inputs, threshold: float) -> list[Result]:
        """For each image, the detections that reach the threshold."""
        return [
            Result(
                (
                    {"label": self.classes[label], "score": score, "box": box}
                    for box, score, label in zip(*row, strict=True)
                    if score >= threshold and score > 0  # NMS leaves rows of zeros.
                ),
                self.classes,
            )
            for row in zip(*(part.tolist() for part in self.detect(inputs)), strict=True)
        ]

    def _as_rgb(self, image: Any) -> np.ndarray:
        if isinstance(image, Tensor):
            if image.ndim == 3 and len(image) <= 4:  # Otherwise its channels are last already.
                image = image.permute(1, 2, 0)
            image = (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
        return as_rgb(image, self.pipeline.pixel_range)
