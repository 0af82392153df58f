"""Finding and reading YAML configs, and merging them with the configs in their `base` key."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from cauvis_lit.errors import UserError
from cauvis_lit.utils.yaml_files import read_yaml

_PACKAGE = Path(__file__).parent.parent
# A wheel has the configs inside the package, and a checkout has them beside it.
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_MAX_BASES = 32  # Over all levels, so this limits the depth too.


def find_config(name: str, folder: Path = Path()) -> Path:
    """A file by its path from `folder`, or else a packaged config by its name."""
    path = folder / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    packaged = PACKAGED / (name.removeprefix("configs/").removesuffix(".yaml") + ".yaml")
    if packaged not in PACKAGED.rglob("*.yaml"):
        names = ", ".join(file.stem for file in sorted(PACKAGED.glob("*.yaml")))
        raise UserError(f"{name}: no such config; the packaged ones are {names}")
    return packaged


def read_config(path: Path, omit: Collection[str] = ()) -> dict[str, Any]:
    """The file's keys, merged over those of its bases. Packaged files lose the keys in `omit`."""
    return _read_with_bases([path], [], omit)


def as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _read_with_bases(
    chain: list[Path], bases_read: list[Path], omit: Collection[str]
) -> dict[str, Any]:
    """Reads the last file of `chain`, in which each file is a base of the one before it."""
    path = chain[-1]
    if not isinstance(content := read_yaml(path), dict):
        raise UserError(f"{path}: not a config: it should hold keys such as model and data")
    content = {key: value for key, value in content.items() if value is not None}  # Empty groups.
    if path.is_relative_to(PACKAGED):
        content = {key: value for key, value in content.items() if key not in omit}
    if "base" not in content:
        return content
    merged: dict[str, Any] = {}
    for name in _as_list(content.pop("base")):
        if not isinstance(name, str):
            raise UserError(f"{path}: base: should be a config's name or path, or a list of them")
        try:
            base = find_config(name, path.resolve().parent)
        except (UserError, OSError, RuntimeError) as error:  # Also a name too long, or a bad `~`.
            raise UserError(f"{path}: base: {error}") from error
        if base.resolve() in map(Path.resolve, chain):
            cycle = " -> ".join(file.name for file in [*chain, base])
            raise UserError(f"{path}: base: a config cannot inherit from itself: {cycle}")
        bases_read.append(base)
        if len(bases_read) > _MAX_BASES:
            raise UserError(f"{chain[0]}: inherits from more than {_MAX_BASES} configs")
        merged = _merge(merged, _read_with_bases([*chain, base], bases_read, omit))
    return _merge(merged, content)


def _merge(old: Any, new: Any, name: str = "") -> Any:
    """Mappings merge key by key, and any other value replaces the old one.

    It accepts jsonargparse's short forms: `a.b: 1`, `a+: [1]`, a class's name in place of a
    mapping, and a class's arguments without `init_args`.
    """
    if isinstance(old, str) and isinstance(new, dict):
        old = {"class_path": old}
    old = old if isinstance(old, dict) else {}
    if "class_path" in old and isinstance(new, str):
        new = {"class_path": new}
    if not isinstance(new, dict):
        return new
    if {"class_path", "init_args"} & {*old, *new}:
        old = {} if _changes_class(old.get("class_path"), new.get("class_path")) else old
        old, new = _merge({}, _with_init_args(old, name), name), _with_init_args(new, name)
    merged = dict(old)
    for key, value in new.items():
        if not isinstance(key, str) or name == "domains":  # A domain's name can be any text.
            merged[key] = value
        elif "." in key:
            group, rest = key.split(".", 1)
            merged[group] = _merge(merged.get(group), {rest: value}, group)
        elif key.endswith("+"):
            key = key[:-1] if key[:-1] in merged else key
            merged[key] = _as_list(merged.get(key) or []) + _as_list(value)
        else:
            merged.pop(f"{key}+", None)
            merged[key] = _merge(merged.get(key), value, key)
    return merged


def _with_init_args(entry: dict[Any, Any], name: str) -> dict[str, Any]:
    """Puts `init_args.` before the keys that are arguments of the class."""
    others = {"class_path", "init_args", "dict_kwargs"}
    others |= {"interval", "monitor"} if name == "lr_scheduler" else set()
    return {k if str(k).split(".")[0] in others else f"init_args.{k}": v for k, v in entry.items()}


def _changes_class(old: Any, new: Any) -> bool:
    """Either can be a bare name, such as DINO for cauvis_lit.heads.DINO."""
    if old is None or new is None:
        return False
    short, long = sorted([str(old), str(new)], key=len)
    return short not in (long, long.rpartition(".")[2])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their keys on the command line."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
