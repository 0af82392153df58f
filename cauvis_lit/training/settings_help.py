"""`--model.help` and the like: each setting of a group, with its value and its description."""

import importlib
import json
import textwrap
from typing import Any, get_type_hints

import docstring_parser

from cauvis_lit.errors import UserError, did_you_mean
from cauvis_lit.training.settings import GROUPS, Settings


def describe(settings: Settings, group: str) -> str:
    """The descriptions come from the docstring of the group's class."""
    cls, values = _find(settings, group)
    docstring = docstring_parser.parse(cls.__doc__ or cls.__init__.__doc__ or "")  # type: ignore[misc]
    descriptions = {item.arg_name: item.description or "" for item in docstring.params}
    lines = [f"{group}: {cls.__name__}. {docstring.short_description or ''}".strip(), ""]
    for name, value in values.items():
        text = " ".join(descriptions.get(name, "").split())
        if isinstance(value, dict) and name != "domains":
            text = f"{text} See --{group}.{name}.help.".strip()
            value = value.get("class_path", "")
        lines.append(f"  --{group}.{name} {value if isinstance(value, str) else json.dumps(value)}")
        lines += textwrap.wrap(text, 96, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([*lines, "", f"The values are those of {settings.name} and your options."])


def _find(settings: Settings, group: str) -> tuple[type, dict[str, Any]]:
    cls, values = None, settings.values
    for name in group.split("."):
        if not isinstance(value := values.get(name), dict):
            groups = [key for key in values if isinstance(values[key], dict)]
            advice = "" if name in values else did_you_mean(name, groups)
            raise UserError(f"{group}: no class is set here that has settings of its own{advice}")
        if "class_path" in value:
            module, _, class_name = value["class_path"].rpartition(".")
            cls = getattr(importlib.import_module(module), class_name)
            values = value.get("init_args", {})
        else:
            cls, values = get_type_hints(cls.__init__)[name] if cls else GROUPS[name], value
    if not isinstance(cls, type):
        raise UserError(f"{group}: no class is set here that has settings of its own")
    return cls, values
