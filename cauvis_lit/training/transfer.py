"""Starting a new run from a checkpoint, whose classes may differ."""

import dataclasses
import re
from collections.abc import Sequence

from cauvis_lit.data.class_names import match_classes
from cauvis_lit.detector import Detector
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint

# These have a row for each class, and after those any row for "no object".
_BY_CLASS = re.compile(r"head\.(.*\.)?(classifier\.(weight|bias)|denoiser\.embedding\.weight)")


def start_from(checkpoint: Checkpoint, detector: Detector, classes: Sequence[str]) -> None:
    """Load the checkpoint into a new detector. Classes that it lacks keep their new weights."""
    own, state = detector.state_dict(), dict(checkpoint.state_dict)
    before, rows = _classes_of(checkpoint), known_classes(checkpoint, classes)
    for name, old in checkpoint.state_dict.items():
        if not (_BY_CLASS.fullmatch(name) and name in own):
            continue
        new = own[name].clone()
        if (len(old) - len(before), old.shape[1:]) == (len(new) - len(classes), new.shape[1:]):
            new[list(rows)], new[len(classes) :] = old[list(rows.values())], old[len(before) :]
            state[name] = new
    try:
        dataclasses.replace(checkpoint, state_dict=state, threshold=None).load_into(detector)
    except UserError as error:
        raise UserError(
            f"{error}\nstart_from needs a --config of that model, such as its run's. "
            "For an export, add --data.reader AnyFormat --data.classes null "
            "--trainer.default_root_dir RUN."
        ) from error


def known_classes(checkpoint: Checkpoint, classes: Sequence[str]) -> dict[int, int]:
    """Maps the index of each class that the checkpoint also has to its index there."""
    matches = match_classes(classes, _classes_of(checkpoint))
    return {row: old for row, old in enumerate(matches) if old >= 0}


def _classes_of(checkpoint: Checkpoint) -> list[str]:
    return [str(name) for name in checkpoint.settings["data"].get("classes") or []]
