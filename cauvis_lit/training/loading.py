"""From a checkpoint to its settings and its module."""

from collections.abc import Sequence
from pathlib import Path

from cauvis_lit.backbone.weights import find_weights
from cauvis_lit.distributed.collectives import fill_cache
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.seen_images import keep_split
from cauvis_lit.training.settings import Settings, flatten


def settings_of(
    checkpoint: Checkpoint, configs: Sequence[str] = (), overrides: Sequence[str] = ()
) -> Settings:
    """The checkpoint's settings, under the configs and the overrides."""
    match checkpoint.settings["model"].get("backbone"):
        case {"init_args": {"weights": str(file)} as arguments} if not Path(file).is_file():
            arguments["weights"] = None  # A path on another machine. The hash checks the hub's.
    settings = Settings(configs, overrides, checkpoint)
    keep_split(checkpoint, settings.data())
    trained, asked = checkpoint.settings["data"].get("classes", []), settings.data().classes
    if any(name in trained and trained.index(name) != asked.index(name) for name in asked):
        raise UserError(f"{checkpoint.path}: its classes are {trained}, not data.classes {asked}")
    return settings


def new_module(settings: Settings, **backbone: bool) -> DetectionModule:
    """`settings.module`, for all ranks to call together: only one downloads pretrained weights."""
    values = flatten(settings.as_dict()["model"]["backbone"])
    from_hub = values.keys() >= {"name", "weights"} and not values["weights"]
    if from_hub and (values | backbone).get("pretrained"):
        fill_cache(lambda: find_weights(values["name"]))
    return settings.module(**backbone)


def restore_module(checkpoint: Checkpoint, settings: Settings) -> DetectionModule:
    """The module with the checkpoint's weights, on the CPU."""
    module = new_module(settings, pretrained=checkpoint.pretrained_hash is not None)
    checkpoint.load_into(module.detector)
    return module
