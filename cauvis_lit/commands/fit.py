"""`fit`: train or resume a run, and then score every domain."""

from argparse import Namespace

from cauvis_lit.training.config_files import as_yaml
from cauvis_lit.training.fit import fit
from cauvis_lit.training.plan import DEFAULT_CONFIG, keys_in
from cauvis_lit.training.run_settings import run_settings
from cauvis_lit.utils.console import out


def run(arguments: Namespace, overrides: list[str]) -> None:
    if not arguments.print_config:
        fit(run_settings(arguments.config, overrides))
        return
    configs = arguments.config or ([] if "data.root" in keys_in(overrides) else [DEFAULT_CONFIG])
    out.print(as_yaml(run_settings(configs, overrides).values), end="")
