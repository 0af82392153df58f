"""Finding and reading YAML configs."""

from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from cauvis_lit.errors import UserError
from cauvis_lit.files import read_bytes

_PACKAGE = Path(__file__).parent.parent
# A wheel has the configs inside the package, and a checkout has them beside it.
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_MOST_VALUES, _MOST_DEPTH = 100_000, 20


def find_config(name: str) -> Path:
    """A file by its path, or a packaged config by its name."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    packaged = {file.stem: file for file in sorted(PACKAGED.glob("*.yaml"))}
    key = name.removeprefix("configs/").removesuffix(".yaml")
    if key not in packaged:
        raise UserError(f"{name}: no such config; the packaged ones are {', '.join(packaged)}")
    return packaged[key]


def read_config(path: Path) -> dict[str, Any]:
    text = read_bytes(path, 1)
    try:
        content = yaml.load(text, _Loader)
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
    if not isinstance(content, dict):
        raise UserError(f"{path}: not a config: it should hold keys such as model and data")
    check_size(content, path)
    return {key: value for key, value in content.items() if value is not None}  # Empty groups.


def as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def check_size(content: Any, path: Path) -> None:
    """Aliases let a small file describe a huge or an endless tree."""
    level, count = [content], 0
    for _ in range(_MOST_DEPTH):
        parents = [item for item in level if isinstance(item, dict | list | tuple)]
        count += sum(map(len, parents))
        if count > _MOST_VALUES:
            break
        level = [child for p in parents for child in (p.values() if isinstance(p, dict) else p)]
    if level:
        raise UserError(
            f"{path}: over the limit of {_MOST_VALUES:,} values or {_MOST_DEPTH} levels"
        )


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML libraries silently drop all that the first one held."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = Counter[str]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                seen[key.value] += 1
                if seen[key.value] > 1:
                    problem = f"the key {key.value} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return node
