"""A baseline: a pretrained detector as it was published, which reports only the data's classes."""

import dataclasses
from pathlib import Path

import torch
from lightning.pytorch.utilities import rank_zero_only

from cauvis_lit.data import AnyFormat
from cauvis_lit.data.checks.holdout import SeenImages
from cauvis_lit.errors import UserError
from cauvis_lit.pretrained.architecture import STATE_KEY
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.transfer import describe_classes, known_classes
from cauvis_lit.utils.console import err


def baseline_checkpoint(settings: Settings, path: Path) -> Checkpoint:
    """A checkpoint of the detector of `model.name`. It is not written yet."""
    if settings.values["start_from"] or not (architecture := settings.architecture):
        raise UserError(
            "a baseline needs --config pretrained --model.name HUB_ID, and no start_from"
        )
    data, aliases = settings.data(), settings.values["model"]["aliases"]
    data.domain_names()  # This finds the splits, and holds out `val` if there is none.
    pretrained = settings.initial_weights
    assert pretrained is not None
    if not (known := known_classes(pretrained, data.classes, aliases)):
        raise UserError(
            f"{architecture.name} knows none of the classes {', '.join(data.classes[:20])}. Train "
            "it with fit, or give its name for a class with --model.aliases.CLASS NAME."
        )
    rank_zero_only(err.print)(describe_classes(pretrained, data.classes, aliases))
    columns = [known.get(row, -1) for row in range(len(data.classes))]
    state = {STATE_KEY: dataclasses.replace(architecture, columns=columns).as_tensor()}
    # It has seen no image. The ids make it hold out the `val` split that `fit` would.
    seen = SeenImages()
    file_ids = data.reader.file_ids if isinstance(data.reader, AnyFormat) else seen.file_ids
    images = {"trained": seen.trained, "validated": seen.validated, "file_ids": file_ids}
    values = settings.as_dict()
    return Checkpoint(
        path,
        {group: values[group] for group in ("model", "data")},
        pretrained.state_dict | state,
        pretrained_hash=None,
        images={name: torch.tensor(array) for name, array in images.items()},
    )
