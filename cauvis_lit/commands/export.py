"""`export`: write the detector as ONNX and as a `torch.export` program, and check both."""

from argparse import Namespace

from cauvis_lit.inference.export import Tolerance, export
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import settings_of
from cauvis_lit.utils.console import out


def run(arguments: Namespace, overrides: list[str]) -> None:
    checkpoint = Checkpoint.read(arguments.ckpt_path)
    settings = settings_of(checkpoint, arguments.config, [*overrides, "--speed.compile=false"])
    folder = arguments.out or checkpoint.path.with_name(f"export-{checkpoint.path.stem}")
    options = {"source": arguments.source, "half": arguments.half, "batched": arguments.batched}
    written = export(checkpoint, settings, arguments.format, folder, **options)
    for name, agreement in written.items():
        out.print(f"{folder / name}: {Tolerance.of(arguments.half).describe(agreement)}.")
    out.print(
        "The input `images` is RGB as uint8 [batch, height, width, 3], of any size. The outputs "
        "are `boxes` (xyxy in its pixels), `scores` and `labels`; model.json has the class names "
        "and the threshold."
    )
    if tile := settings.data().pipeline.tile:
        out.print("It was trained on tiles: give it windows of {} × {} pixels.".format(*tile))
    if pixel_range := settings.data().pipeline.pixel_range:
        out.print(
            "Scale images of over 8 bits to uint8 first, from {:g} to {:g}.".format(*pixel_range)
        )
