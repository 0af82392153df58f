"""Reading YAML safely and within size limits, for configs and for data sets' descriptions."""

from pathlib import Path
from typing import Any

import yaml

from cauvis_lit.errors import UserError
from cauvis_lit.utils.files import read_bytes

_MAX_VALUES, _MAX_DEPTH = 100_000, 20


def read_yaml(path: Path, as_text: bool = False) -> Any:
    """With `as_text`, values such as 007 and no stay as they are written."""
    text = read_bytes(path, 1)
    try:
        content = yaml.load(text, _TextLoader if as_text else _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}".encode() in text:
            hint = " (the file has no-break spaces; replace them with plain ones)"
        raise UserError(f"{path}: line {line}: {error.problem}{hint}") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: not a config: {error}") from error
    check_size(content, path)
    return content


def check_size(content: Any, path: Path) -> None:
    """Aliases let a small file describe a huge or an endless tree."""
    level, count = [content], 0
    for _ in range(_MAX_DEPTH):
        parents = [item for item in level if isinstance(item, dict | list | tuple)]
        count += sum(map(len, parents))
        if count > _MAX_VALUES:
            break
        level = [child for p in parents for child in (p.values() if isinstance(p, dict) else p)]
    if level:
        raise UserError(f"{path}: over the limit of {_MAX_VALUES:,} values or {_MAX_DEPTH} levels")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML would silently drop the first one's value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                problem = f"the key {key.value} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node


class _TextLoader(_Loader):
    yaml_implicit_resolvers = {}  # noqa: RUF012
