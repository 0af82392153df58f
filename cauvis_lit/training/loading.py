"""Building the settings and the module of a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from cauvis_lit.backbone.weights import find_weights
from cauvis_lit.distributed.collectives import fill_cache
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import flatten
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.settings import Settings


def settings_of(
    checkpoint: Checkpoint, configs: Sequence[str] = (), overrides: Sequence[str] = ()
) -> Settings:
    """The checkpoint's settings, with the configs and the overrides applied."""
    match checkpoint.settings["model"].get("backbone"):
        case {"init_args": {"weights": str(file)} as arguments} if not Path(file).is_file():
            arguments["weights"] = (
                None  # A path on another machine. The hash checks the hub's file.
            )
    settings = Settings(configs, overrides, checkpoint)
    trained, asked = checkpoint.settings["data"].get("classes", []), settings.data().classes
    if any(name in trained and trained.index(name) != asked.index(name) for name in asked):
        raise UserError(f"{checkpoint.path}: its classes are {trained}, not data.classes {asked}")
    return settings


def download_once(settings: Settings, pretrained: bool | None = None) -> None:
    """Download the pretrained weights on one rank of each node. All ranks call this together."""
    backbone = flatten(settings.values["model"]["backbone"] or {})
    from_hub = backbone.keys() >= {"name", "weights"} and not backbone["weights"]
    if from_hub and (backbone.get("pretrained") if pretrained is None else pretrained):
        fill_cache(lambda: find_weights(backbone["name"]))


def restore_module(
    checkpoint: Checkpoint, settings: Settings, cls: type[DetectionModule] = DetectionModule
) -> DetectionModule:
    """The module with the checkpoint's weights, on the CPU."""
    pretrained = checkpoint.pretrained_hash is not None
    download_once(settings, pretrained)
    module = settings.module(pretrained, cls)
    checkpoint.load_into(module.detector)
    module.image_hashes = checkpoint.images
    return module
