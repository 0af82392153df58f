"""The classes that a checkpoint may name. Parsing a `class_path` imports it, which runs code."""

import importlib
import inspect
import re
import types
import typing
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, Literal

from cauvis_lit.data import DetectionData
from cauvis_lit.errors import UserError
from cauvis_lit.training.module import DetectionModule

_OURS = re.compile(r"cauvis_lit\.(backbone|heads|loss|data)\.[A-Z]\w*")
_CONTAINERS = (list, tuple, dict, Sequence, Mapping, types.UnionType, typing.Union)


def check_classes(settings: Mapping[str, Any], trusted: set[str], path: Path) -> None:
    """Refuse settings that name a class that is neither this package's nor trusted.

    The optimiser, scheduler and transforms are not parsed; `ClassSpec` checks those.
    """

    def check(owner: Any, arguments: Any) -> None:
        if not isinstance(arguments, dict):
            raise UserError(f"{path}: its settings are damaged")
        parameters = inspect.signature(owner, eval_str=True).parameters
        for key, value in arguments.items():
            if key not in parameters:
                raise UserError(f"{path}: it has a setting {key} that {owner.__name__} lacks")
            hint = parameters[key].annotation
            if value is None or _is_plain(hint) or _is_numbers(value):
                continue
            if hint is inspect.Parameter.empty:  # The parser might import any string as a class.
                raise UserError(f"{path}: give {owner.__name__}'s argument {key} a type annotation")
            if hasattr(hint, "__dataclass_fields__"):
                check(hint, value)
                continue
            named = isinstance(value, dict) and value.keys() <= {"class_path", "init_args"}
            name = str(value.get("class_path") if named else value)
            if not (kind := named and _find(name, trusted)):
                raise UserError(
                    f"{path}: it names {name}, which is not a class of this package. "
                    "If you trust that code, pass a --config that names it."
                )
            check(kind, value.get("init_args", {}))

    check(DetectionModule, settings["model"])
    check(DetectionData, settings["data"])


def _find(name: str, trusted: set[str]) -> type | None:
    if name not in trusted and not _OURS.fullmatch(name):
        return None
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot import {name}: {error}") from error


def _is_numbers(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float) for item in items)


def _is_plain(hint: Any) -> bool:
    """Whether the parser treats every value of this type as plain data."""
    origin = typing.get_origin(hint)
    if origin in _CONTAINERS:
        return all(map(_is_plain, typing.get_args(hint)))
    if isinstance(hint, type) and issubclass(hint, Enum | Path):
        return True
    return origin is Literal or hint in (bool, int, float, str, type(None), ...)
