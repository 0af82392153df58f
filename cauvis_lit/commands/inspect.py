"""`inspect`: plot what the adapter does to an image, and save the numbers in `inspect.json`."""

from argparse import Namespace
from pathlib import Path

from PIL import Image

from cauvis_lit.backbone import Backbone, Cauvis
from cauvis_lit.data.images import read_image
from cauvis_lit.distributed.launch import lone_fabric
from cauvis_lit.errors import UserError
from cauvis_lit.evaluation.adapter import measure_adapter
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import restore_module, settings_of
from cauvis_lit.utils.console import out
from cauvis_lit.utils.outputs import OutputFolder
from cauvis_lit.visualization.adapter_plots import PLOTS, draw_plot

_MEASUREMENTS = "inspect.json"


def run(arguments: Namespace, overrides: list[str]) -> None:
    source, folder = arguments.source, OutputFolder(arguments.out, "inspect")
    if source.resolve() in [(folder.path / name).resolve() for name in PLOTS]:
        raise UserError(f"{source}: --out would replace this image; name another folder")
    checkpoint = Checkpoint.read(arguments.ckpt_path)
    settings = settings_of(checkpoint, arguments.config, overrides)
    image = read_image(source, settings.data().pipeline.pixel_range)
    fabric = lone_fabric(settings.trainer_arguments())
    detector = restore_module(checkpoint, settings).detector.eval()
    _require_cauvis(detector.backbone, checkpoint.path)
    folder.claim([*PLOTS, _MEASUREMENTS])

    inputs = settings.data().pipeline.batch([image]).on(fabric.device)
    try:
        with fabric.autocast():
            measurements = measure_adapter(detector.to(fabric.device), inputs)
    except FloatingPointError as error:
        raise UserError(f"{checkpoint.path}: {error}") from error
    background = Image.fromarray(image)
    background.thumbnail((640, 640))
    for name in PLOTS:
        folder.save_picture(name, draw_plot(name, measurements, background))
    names = {"checkpoint": str(checkpoint.path), "image": str(source)}
    folder.write_json(_MEASUREMENTS, names | measurements)
    out.print("Distinct prompts: {distinct:,} of {count:,}.".format(**measurements["prompts"]))
    out.print(f"The plots and {_MEASUREMENTS} are in {folder.path}.")


def _require_cauvis(backbone: Backbone, path: Path) -> None:
    if (adapter := getattr(backbone, "adapter", None)) is None:
        raise UserError(f"{path}: its backbone has no adapter, so there is nothing to inspect")
    if getattr(type(adapter), "bind", None) is not Cauvis.bind:
        raise UserError(
            f"{path}: its adapter is {type(adapter).__name__}; inspect draws only Cauvis"
        )
