"""The command line. Nothing heavy is imported before a command runs, so help comes at once."""

import argparse
import gc
import importlib
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

from cauvis_lit.distributed.signals import watch
from cauvis_lit.errors import Stopped, UserError
from cauvis_lit.utils.streams import outlive_streams

_SETTING = re.compile(
    r"--(seed_everything|save_every_minutes|start_from|(model|data|speed|trainer)(\.[^=]+)?)"
    r"(?P<value>=.*)?",
    re.S,
)
_HELP = {
    "data": """\
  --data.root DIR                   the data's folder
  --data.domains.NAME DIR           one more domain to score, in any format
""",
    "training": """\
  --trainer.max_epochs N            how long to train; it can be changed when a run resumes
  --data.image_size N               the input's side, a multiple of 16; small objects need more
  --data.batch_size N               images in one optimiser step, over all devices
  --start_from F                    a checkpoint to start training from, with any classes
  --trainer.default_root_dir RUN    the run's folder (default: checkpoints/<config or data>)
""",
    "model": """\
  --data.device_batch_size N        the most images in one forward pass (null: what fits)
  --model.backbone.weights FILE     the ViT's weights, on a machine without the internet
  --trainer.devices N               how many GPUs, or processes on a CPU
  --trainer.precision P             32-true, bf16-mixed or 16-mixed (default: what suits)
""",
}
_TOPICS = {
    "check": ["data"],
    "fit": ["data", "training", "model"],
    "validate": ["data", "model"],
    "robustness": ["data", "model"],
}


@outlive_streams
def main(words: Sequence[str] | None = None) -> int:
    own, overrides = _split(sys.argv[1:] if words is None else words)
    parser = _parser()
    arguments, unknown = parser.parse_known_args(own)
    if unknown:
        advice = f"`cauvis-lit {arguments.command} --help` lists its options"
        parser.exit(2, f"error: unrecognized arguments: {' '.join(unknown)}\n{advice}.\n")
    # Lightning's advice on workers, logging and `srun` does not apply to how it is used here.
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", module="PIL")  # Its remarks on metadata name no file.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Nor does DDP's on unused weights.
    try:
        with watch.watching():
            command = f"cauvis_lit.commands.{arguments.command.replace('-', '_')}"
            module = sys.modules.get(command) or _import_quickly(command)
            for name in ("lightning.pytorch", "lightning.fabric"):
                logging.getLogger(name).setLevel(logging.WARNING)
            module.run(arguments, overrides)
    except Stopped as stop:
        from cauvis_lit.utils.console import out

        out.print(str(stop))
        return stop.status
    except Exception as error:
        if arguments.debug:
            traceback.print_exc()
        print("error:", _explain(error, arguments.debug), file=sys.stderr)
        return error.status if isinstance(error, UserError) else 1
    return 0


def _import_quickly(name: str) -> ModuleType:
    """The libraries' objects stay for good, and searching them for garbage takes seconds."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _explain(error: Exception, debug: bool) -> str:
    if isinstance(error, UserError):
        # A loader's worker hands its error over with a traceback in front.
        return str(error).rpartition("errors.UserError: ")[2].strip()
    lines = ["".join(traceback.format_exception_only(error)).strip()]
    if (torch := sys.modules.get("torch")) and isinstance(error, torch.OutOfMemoryError):
        lines.append(
            "The GPU's memory is full. Try --speed.checkpoint_activations true, or a lower "
            "--data.device_batch_size or --data.image_size."
        )
    return "\n".join(lines if debug else [*lines, "Add --debug for the traceback."])


def _split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command's own words, and those that set keys of the config."""
    own, overrides, rest = [], [], iter(words)
    for word in rest:
        if not (setting := _SETTING.fullmatch(word)):
            own.append(word)
        elif setting["value"] or (value := next(rest, None)) is None:
            overrides.append(word)
        else:
            overrides.append(f"{word}={value}")
    return own, overrides


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cauvis-lit",
        description="Train an object detector on one domain so that it holds up in others.",
    )
    parser.add_argument("--version", action="version", version=version("cauvis-lit"))
    parser.add_argument("--debug", action="store_true", help="print an error's traceback")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, needs_config: bool | None) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog="Any key of a config can follow, and wins over the config. For example:\n"
            + "".join(_HELP[topic] for topic in _TOPICS.get(name, ["model"]))
            + "`cauvis-lit fit --print_config` lists them all.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        sub.add_argument(
            "--debug",
            action="store_true",
            default=argparse.SUPPRESS,
            help="print an error's traceback",
        )
        if needs_config is not None:
            sub.add_argument(
                "-c",
                "--config",
                action="append",
                default=[],
                required=needs_config,
                metavar="C",
                help="a YAML file, or a packaged one such as custom_small, sdgod or mini; "
                "if repeated, the later one wins",
            )
        return sub

    def path(
        sub: argparse.ArgumentParser, name: str, metavar: str, text: str, **more: bool
    ) -> None:
        sub.add_argument(name, type=_path, metavar=metavar, help=text, **more)  # type: ignore[arg-type]

    command("demo", "train a small detector on drawn images, in ./cauvis-demo", None)

    sub = command("check", "tell what the data holds, and what is wrong with it", False)
    path(sub, "--out", "DIR", "for the contact sheet; default: check-<the data folder's name>")
    sub.add_argument("--json", action="store_true", help="print JSON alone")

    sub = command("fit", "train, or resume, and score every domain", False)
    sub.add_argument("--print_config", action="store_true", help="print every setting and exit")

    sub = command("validate", "score a checkpoint on every domain", False)
    path(sub, "--ckpt_path", "F", "default: best.ckpt of C's run, or of the only run")
    path(sub, "--out", "DIR", "for metrics.json; default: validate-<F's name> beside F")

    sub = command("predict", "detect objects in images and videos, and draw them", False)
    path(sub, "--ckpt_path", "F", "the checkpoint", required=True)
    path(sub, "--source", "PATH", "an image, a video, or a folder with such", required=True)
    path(sub, "--out", "DIR", "for the pictures and detections.json", required=True)
    sub.add_argument("--threshold", type=float, default=0.3, help="the lowest score (0.3)")
    sub.add_argument("--no_pictures", action="store_true", help="write the JSON alone")
    sub.add_argument(
        "--coco",
        nargs="?",
        const=True,
        type=_path,
        metavar="LABELS",
        help="also write coco_results.json, with the ids of this COCO file",
    )

    sub = command("robustness", "score a checkpoint under 15 corruptions at 5 severities", False)
    path(sub, "--ckpt_path", "F", "the checkpoint", required=True)
    path(sub, "--out", "DIR", "default: robustness-<F's name> beside F")
    sub.add_argument("--corruptions", nargs="+", metavar="NAME", help="only these, such as fog")
    sub.add_argument("--severities", nargs="+", type=int, choices=range(1, 6), help="only these")

    sub = command("export", "write the detector as ONNX and as a torch.export program", False)
    path(sub, "--ckpt_path", "F", "the checkpoint", required=True)
    path(sub, "--out", "DIR", "default: export-<F's name> beside F")
    path(sub, "--source", "PATH", "images to check the result on; default: drawn ones")
    formats = ["pt2", "onnx"]
    sub.add_argument("--format", nargs="+", choices=formats, default=formats, help="(both)")

    sub = command("inspect", "draw what the adapter does to an image", False)
    path(sub, "--ckpt_path", "F", "the checkpoint", required=True)
    path(sub, "--source", "IMAGE", "the image", required=True)
    path(sub, "--out", "DIR", "for the pictures and figures", required=True)

    sub = command("import-mmdet", "convert the authors' MMDetection checkpoint", True)
    path(sub, "file", "FILE", "their checkpoint")
    path(sub, "--out", "F", "the new checkpoint", required=True)

    sub = command("benchmark", "time training and inference, without data or downloads", True)
    sub.add_argument("--batch_size", type=int, metavar="N", help="images on each device")
    sub.add_argument("--steps", type=int, default=3, metavar="N", help="timed steps (3)")
    sub.add_argument("--devices", type=int, metavar="N", help="how many devices (1)")
    sub.add_argument("--json", action="store_true", help="print JSON alone")

    sub = command("doctor", "check that this machine trains correctly, and time its options", False)
    sub.add_argument("--json", action="store_true", help="print JSON alone")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()
