"""The `data` settings alone. Parsing the other groups would import PyTorch, Lightning and timm."""

from argparse import ArgumentError
from collections.abc import Sequence

from jsonargparse import ArgumentParser

from cauvis_lit.data import BaseDetectionData
from cauvis_lit.training.config_files import find_config, read_config

NOT_PARSED = "seed limits transforms"  # `Settings` supplies these arguments.

_UNRELATED = "model", "speed", "trainer", "seed_everything"  # They do not change the splits.


def data_only(configs: Sequence[str], overrides: Sequence[str]) -> BaseDetectionData | None:
    """The data that `Settings` would give, without its loaders.

    It is None if the user has set anything else, or has made a mistake. Only `Settings` knows all
    keys, so it must then check them and explain the mistake.
    """
    contents = [read_config(find_config(name), _UNRELATED) for name in configs]
    parser = ArgumentParser(exit_on_error=False, add_help=False, allow_abbrev=False)
    parser.add_class_arguments(BaseDetectionData, "data", skip=set(NOT_PARSED.split()))
    parsed = parser.get_defaults()
    try:
        for content in contents:
            parsed = parser.parse_object(content, parsed, _skip_validation=True)
        return parser.instantiate(parser.parse_args(overrides, parsed)).data
    except (ArgumentError, ImportError, TypeError, ValueError):
        return None
