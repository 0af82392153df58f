"""Records a run's images in its checkpoints, so that they are never scored as new ones."""

from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cauvis_lit.data import AnyFormat, DetectionData
from cauvis_lit.data.checks.duplicates import perceptual_hashes
from cauvis_lit.data.checks.holdout import (
    SeenImages,
    file_ids,
    sampled_by_record,
    trained_by_record,
)
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint

_STORED = "trained", "validated", "file_ids"


def avoid_seen_images(initial: Checkpoint, data: DetectionData) -> None:
    """Keep what the initial weights were trained on out of an automatic `val` split."""
    data.seen_before = trained_on(initial, data)
    if isinstance(data.reader, AnyFormat):
        data.reader.seen = data.seen_before


def keep_split(checkpoint: Checkpoint, data: DetectionData) -> None:
    """Make an automatic split repeat the checkpoint's. Other data is not split."""
    if isinstance(data.reader, AnyFormat) and checkpoint.images:
        ids = trained_on(checkpoint, data).file_ids
        data.reader.was_trained_on = lambda images: np.isin(file_ids(images), ids)
    elif isinstance(data.reader, AnyFormat):
        data.reader.was_trained_on = partial(trained_by_record, _record(checkpoint))


def record_images(
    data: DetectionData, earlier: dict[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """The value of `Checkpoint.images` after training on this data, given its earlier value."""
    seen = _seen_in(data)
    hashes = [seen.trained, data.seen_before.trained]
    if earlier:
        hashes.append(earlier["trained"].numpy())
    trained = np.unique(np.concatenate(hashes), axis=0)
    return dict(zip(_STORED, map(torch.tensor, (trained, *seen[1:3])), strict=True))


def trained_on(checkpoint: Checkpoint, data: DetectionData) -> SeenImages:
    """The images that the checkpoint has seen. If it has no hashes, they are looked for on disk."""
    match checkpoint.images:
        case None:
            return _search(checkpoint, data)
        case {
            "trained": Tensor() as a,
            "validated": Tensor() as b,
            "file_ids": Tensor() as ids,
        } if all(x.dtype == torch.uint8 and x.shape[1:] == (32,) for x in (a, b)):
            return SeenImages(a.numpy(), b.numpy(), ids.numpy())
    raise UserError(f"{checkpoint.path}: a damaged checkpoint: its image hashes are wrong")


def _search(checkpoint: Checkpoint, data: DetectionData) -> SeenImages:
    """Look where the checkpoint's data was, and then for its recorded split in the given data."""
    from cauvis_lit.training.settings import Settings  # It imports this file.

    record, found = _record(checkpoint), SeenImages(complete=False)
    count = record.partition("|")[2].split()[:1]
    for moved in (False, True) if record else (False,):
        with suppress(OSError, UserError):
            own = Settings(checkpoint=checkpoint).data()
            if moved:
                own.root, own.added = data.root, data.added
                images = (image for split in own.domains.values() for image in split.paths())
                sample = perceptual_hashes(list(sampled_by_record(record, images)))
                found = found._replace(trained=sample)
            seen = _seen_in(own)
            if len(seen.file_ids) or (not moved and count in ([], [str(len(seen.trained))])):
                return seen
    return found


def _seen_in(data: DetectionData) -> SeenImages:
    source = data.read_domain(data.domain_names()[0])
    trained, validated = (perceptual_hashes(x.paths()) for x in (data.training_split, source))
    if isinstance(data.reader, AnyFormat):
        return SeenImages(trained, validated, data.reader.file_ids)
    return SeenImages(trained, validated)


def _record(checkpoint: Checkpoint) -> str:
    """How a checkpoint without hashes describes its automatic split."""
    match checkpoint.settings["data"]:
        case {"reader": {"init_args": {"divided": str(record)}}}:
            return record
    return ""
