"""`import-mmdet`: convert the authors' MMDetection checkpoint to this package's format."""

from argparse import Namespace

import torch

from cauvis_lit.backbone.weights import cached_weights
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import flatten
from cauvis_lit.training.mmdet import convert, read_mmdet
from cauvis_lit.training.settings import Settings
from cauvis_lit.utils.console import out
from cauvis_lit.utils.outputs import OutputFolder


def run(arguments: Namespace, overrides: list[str]) -> None:
    settings = Settings(arguments.config, overrides)
    settings.data()  # Checks the settings that the checkpoint will hold.
    mmdet_state = read_mmdet(arguments.file)
    folder = OutputFolder(arguments.out.parent, "import-mmdet")
    folder.claim([arguments.out.name])

    # The file holds the whole ViT, so nothing is downloaded. If the pretrained weights are on this
    # machine, the new checkpoint leaves out the tensors that equal them.
    values = settings.as_dict()
    vit = flatten(values["model"]["backbone"])
    is_local = vit.get("pretrained") and (vit.get("weights") or cached_weights(vit["name"]))
    detector = settings.module(pretrained=bool(is_local)).detector
    state, backbone = convert(mmdet_state, detector, arguments.file), detector.backbone
    backbone.pretrained_keys = frozenset(
        name
        for name, tensor in backbone.state_dict().items()
        if name in backbone.pretrained_keys and torch.equal(tensor, state[f"backbone.{name}"])
    )
    if not backbone.pretrained_keys:
        backbone.pretrained_hash = None
    detector.load_state_dict(state)
    with folder.writing(arguments.out.name) as file:
        file.write(Checkpoint.of(detector, values, arguments.out).as_bytes())
    kept = "refers to the pretrained ViT" if backbone.pretrained_keys else "holds the whole ViT"
    out.print(f"Wrote {arguments.out}, which {kept}.")
