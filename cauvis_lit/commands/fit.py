"""`fit`: train or resume a run, and then score every domain."""

import os
from argparse import Namespace
from pathlib import Path

from cauvis_lit.errors import UserError
from cauvis_lit.training.config_files import as_yaml
from cauvis_lit.training.fit import fit
from cauvis_lit.training.settings import Settings
from cauvis_lit.utils.console import out


def run(arguments: Namespace, overrides: list[str]) -> None:
    settings = Settings(arguments.config or ["custom_small"], overrides)
    if arguments.print_config:
        out.print(as_yaml(settings.values), end="")
        return
    if not arguments.config:  # The run is named after the data's folder.
        if not (root := settings.values["data"]["root"]):
            raise UserError("data.root: not set; name the data's folder with --data.root DIR")
        settings.name = Path(os.path.normpath(root)).name
    fit(settings)
