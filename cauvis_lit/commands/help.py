"""`--model.help`, `--data.help` and the like, after any command."""

from argparse import Namespace

from cauvis_lit.training.settings import Settings
from cauvis_lit.training.settings_help import describe
from cauvis_lit.utils.console import out


def run(arguments: Namespace, overrides: list[str]) -> None:
    out.print(describe(Settings(arguments.config or ["custom_small"], overrides), arguments.group))
