"""Starting a new run from a checkpoint, whose classes may be others."""

import re
from collections.abc import Sequence
from pathlib import Path

from cauvis_lit.data.class_names import match_classes
from cauvis_lit.detector import Detector
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint

# These have a row for each class, and after those any row for "no object".
_BY_CLASS = re.compile(r"head\.(.*\.)?(classifier\.(weight|bias)|denoiser\.embedding\.weight)")


def start_from(path: Path, detector: Detector, classes: Sequence[str]) -> list[str]:
    """Load the checkpoint into a new detector. Returns the classes that it knew, by name."""
    checkpoint, own = Checkpoint.read(path), detector.state_dict()
    before = [str(name) for name in checkpoint.settings["data"].get("classes") or []]
    rows = {row: old for row, old in enumerate(match_classes(classes, before)) if old >= 0}
    for name, old in checkpoint.state_dict.items():
        if not (_BY_CLASS.fullmatch(name) and name in own):
            continue
        new = own[name].clone()
        if (len(old) - len(before), old.shape[1:]) == (len(new) - len(classes), new.shape[1:]):
            new[list(rows)], new[len(classes) :] = old[list(rows.values())], old[len(before) :]
            checkpoint.state_dict[name] = new
    try:
        checkpoint.load_into(detector)
    except UserError as error:
        raise UserError(
            f"{error}\nstart_from needs a --config of that model, such as its run's. "
            "For an export, add --data.reader AnyFormat --data.classes null "
            "--trainer.default_root_dir RUN."
        ) from error
    return [classes[row] for row in rows]
