"""`robustness`: score a checkpoint on corrupted copies of the source domain's images."""

from argparse import Namespace

from cauvis_lit.data.corruptions import CORRUPTIONS, SEVERITIES
from cauvis_lit.distributed.launch import build_fabric, launch
from cauvis_lit.errors import UserError, require_extra
from cauvis_lit.inference.robustness import RESULTS, score_corruptions
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import settings_of
from cauvis_lit.utils.console import out
from cauvis_lit.utils.outputs import OutputFolder
from cauvis_lit.visualization.robustness import robustness_plot, robustness_table

_PLOT = "robustness.png"


def run(arguments: Namespace, overrides: list[str]) -> None:
    require_extra("robustness", "imagecorruptions")
    if unknown := set(arguments.corruptions or ()) - set(CORRUPTIONS):
        raise UserError(f"--corruptions: {min(unknown)} is not one of {', '.join(CORRUPTIONS)}")
    names = [name for name in CORRUPTIONS if name in (arguments.corruptions or CORRUPTIONS)]
    severities = sorted(set(arguments.severities or SEVERITIES))
    checkpoint = Checkpoint.read(arguments.ckpt_path)
    settings = settings_of(checkpoint, arguments.config, overrides)
    fabric = build_fabric(settings.trainer_arguments())
    launch(fabric)
    default = checkpoint.path.with_name(f"robustness-{checkpoint.path.stem}")
    folder = OutputFolder(arguments.out or default, "robustness")
    if fabric.is_global_zero:
        folder.claim([RESULTS, _PLOT])
    if results := score_corruptions(checkpoint, settings, fabric, folder, names, severities):
        folder.save_picture(_PLOT, robustness_plot(*results))
        out.print(robustness_table(*results))
        out.print(f"All metrics are in {folder.path / RESULTS}, beside {_PLOT}.")
