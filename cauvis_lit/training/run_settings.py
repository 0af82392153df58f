"""The settings of a `fit`."""

import os
from collections.abc import Sequence
from pathlib import Path

from cauvis_lit.errors import UserError
from cauvis_lit.training.settings import Settings


def run_settings(configs: Sequence[str], overrides: Sequence[str]) -> Settings:
    """Without a config, the default detector in a run that is named after the data's folder."""
    settings = Settings(configs or ["custom_small"], overrides)
    if not configs:
        if not (root := settings.values["data"]["root"]):
            raise UserError("data.root: not set; name the data's folder with --data.root DIR")
        settings.name = Path(os.path.normpath(root)).name
    return settings
