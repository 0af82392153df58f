"""Collecting every rank's detections, and scoring them on the first."""

from collections import defaultdict
from typing import Any

import numpy as np
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from cauvis_lit.data import DetectionData, Split
from cauvis_lit.distributed.collectives import gather
from cauvis_lit.errors import UserError
from cauvis_lit.evaluation.analysis import Analysis, analyse_domain
from cauvis_lit.evaluation.metrics import METRICS, score_domain, summarise
from cauvis_lit.structures import BatchDetections, Detections, GroundTruth, ImageBatch

_ByImage = dict[int, tuple[np.ndarray, ...]]  # An image's index gives its boxes, scores and labels.


def by_image(found: BatchDetections, indices: list[int]) -> _ByImage:
    # Copies, as small tensors that stay alive would pin the large blocks around them.
    arrays = [tensor.cpu().numpy().copy() for tensor in found]
    return dict(zip(indices, zip(*arrays, strict=True), strict=True))


def join_images(results: _ByImage, split: Split) -> tuple[Detections, GroundTruth]:
    """The detections as one table, and the true boxes of their images. It empties `results`."""
    indices = sorted(results)
    columns = zip(*(results.pop(index) for index in indices), strict=True)
    boxes, scores, labels = map(np.concatenate, columns)
    found = Detections(np.repeat(indices, len(scores) // len(indices)), boxes, labels, scores)
    found = found.take(found.scores != 0)  # Without the rows that NMS emptied.
    return found, split.truth.take(np.isin(split.truth.images, indices))


class Scorer(Callback):
    """After each validation, `metrics` holds its figures on every rank."""

    analysing = False
    """Whether the first rank also keeps, in `analyses`, what a report shows of each domain."""

    def __init__(self, data: DetectionData) -> None:
        self.data = data
        self.metrics: dict[str, Any] = {}
        self.analyses: dict[str, Analysis] = {}
        self._found: defaultdict[int, _ByImage] = defaultdict(dict)

    @property
    def source(self) -> dict[str, Any]:
        return next(iter(self.metrics["domains"].values()))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: ImageBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._found[dataloader_idx] |= by_image(outputs, batch.indices)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        domains, splits = {}, list(self.data.domains.items())
        self.analyses = {}
        for number in sorted(self._found):
            (name, split), found = splits[number], gather(self._found.pop(number))
            if trainer.is_global_zero:
                domains[name] = self._score(name, found, split)
        domains = trainer.strategy.broadcast(domains)
        if broken := [name for name, figures in domains.items() if not figures]:
            raise UserError(f"the detections in {broken[0]} are not finite: the model has diverged")
        self.metrics = summarise(domains, self.data.unseen_names)
        figures = {f"{name}/{key}": row[key] for name, row in domains.items() for key in METRICS}
        figures = {key: value for key, value in figures.items() if value is not None}
        pl_module.log_dict(figures, logger=False)  # For callbacks that watch a figure.
        if trainer.state.fn != "fit":  # These are the figures of `best.ckpt`, not of this step.
            figures = {f"best/{key}": value for key, value in figures.items()}
        for logger in [] if trainer.sanity_checking else trainer.loggers:
            logger.log_metrics(figures, trainer.global_step)

    def _score(self, name: str, results: _ByImage, split: Split) -> dict[str, Any]:
        """Over the images that were run: all, unless the number of batches is limited."""
        images, data = len(results), self.data
        found, truth = join_images(results, split)
        if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
            return {}
        if self.analysing:
            source = next(iter(self.analyses.values()), None)
            threshold = source.threshold if source else None
            self.analyses[name] = analyse_domain(found, truth, len(data.classes), threshold)
        return score_domain(found, truth, images, data.classes, data.published_min_size)
