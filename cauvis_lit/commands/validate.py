"""`validate`: score a checkpoint on every domain."""

from argparse import Namespace
from pathlib import Path

from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import settings_of
from cauvis_lit.training.run import RUNS, Run
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.validate import validate
from cauvis_lit.utils.outputs import OutputFolder


def run(arguments: Namespace, overrides: list[str]) -> None:
    path = arguments.ckpt_path or _default(arguments.config, overrides)
    checkpoint = Checkpoint.read(path)
    folder = OutputFolder(arguments.out or path.with_name(f"validate-{path.stem}"), "validate")
    validate(checkpoint, settings_of(checkpoint, arguments.config, overrides), folder)


def _default(configs: list[str], overrides: list[str]) -> Path:
    """`best.ckpt` of the config's run, or of the only run."""
    if configs:
        return Run.of(Settings(configs, overrides)).best
    found = sorted(RUNS.glob("*/best.ckpt"))
    if len(found) == 1:
        return found[0]
    listing = "".join(f"\n  {path}" for path in found)
    raise UserError(f"{RUNS} holds {len(found) or 'no'} runs; name one with --ckpt_path{listing}")
