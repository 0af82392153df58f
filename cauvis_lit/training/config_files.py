"""Finding and reading YAML configs."""

from pathlib import Path
from typing import Any

import yaml

from cauvis_lit.errors import UserError
from cauvis_lit.utils.yaml_files import read_yaml

_PACKAGE = Path(__file__).parent.parent
# A wheel has the configs inside the package, and a checkout has them beside it.
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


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
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise UserError(f"{path}: not a config: it should hold keys such as model and data")
    return {key: value for key, value in content.items() if value is not None}  # Empty groups.


def as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
