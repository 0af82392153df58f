"""The settings that name an optimiser, a scheduler or transforms by `class_path`.

They stay plain data until training needs them, so opening a checkpoint never imports them.
jsonargparse would import them while parsing, and would fill in every default. That would hide
which arguments the user gave, and tie a checkpoint to one version of each library.
"""

import importlib
import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from cauvis_lit.data.transforms import TRANSFORM_TYPES
from cauvis_lit.errors import UserError, did_you_mean, full_message

OPTIMIZER, SCHEDULER, TRANSFORMS = "model.optimizer", "model.lr_scheduler", "data.transforms"

LIBRARIES: dict[str, tuple[str, tuple[type, ...]]] = {
    OPTIMIZER: ("torch.optim", (Optimizer,)),
    SCHEDULER: ("torch.optim.lr_scheduler", (LRScheduler,)),
    TRANSFORMS: ("albumentations", TRANSFORM_TYPES),
}
"""For each key, the module in which a bare class name is looked up, and the base classes."""

_SCHEDULER_OPTIONS = "interval", "monitor"  # Beside `class_path`, as in Lightning.
_FUNCTION_ARGUMENTS = "lr_lambda", "scale_fn"  # Given as import paths.
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")  # PyYAML reads 1e-3 as a string.


@dataclass(frozen=True)
class ClassSpec:
    """A class and its arguments. Calling it builds the object.

    Args:
        key: The setting that it comes from.
        value: Its `class_path` and `init_args`.
        trusted: The import paths that the user has written. Others must be the library's classes.
    """

    key: str
    value: Mapping[str, Any]
    trusted: Collection[str] = ()

    @property
    def init_args(self) -> dict[str, Any]:
        return dict(self.value["init_args"])

    @property
    def cls(self) -> type:
        library, bases = LIBRARIES[self.key]
        found = self._import(path := self.value["class_path"])
        if not (isinstance(found, type) and issubclass(found, bases)):
            raise UserError(
                f"{self.key}: {path} is not a subclass of {library}.{bases[0].__name__}"
            )
        return found

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.cls).parameters

    def check(self) -> None:
        """Refuse an unknown class or argument. albumentations would ignore the argument."""
        parameters = self.parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name, value in self.init_args.items():
            if name not in parameters and not takes_any:
                advice = did_you_mean(name, parameters)
                raise UserError(f"{self.key}: {self.cls.__name__} has no argument {name}{advice}")
            for item in filter(_is_spec, _as_list(value)):
                ClassSpec(self.key, item, self.trusted).check()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`kwargs` win over `init_args`. Nested classes, as in `OneOf`, get the same `args`."""
        given = {name: self._build(name, value, args) for name, value in self.init_args.items()}
        cls = self.cls
        if args and "optimizer" in self.parameters:  # It comes second in `ChainedScheduler`.
            kwargs["optimizer"], args = args[0], args[1:]
        try:
            return cls(*args, **given | kwargs)
        except (TypeError, ValueError, RuntimeError, KeyError) as error:
            raise UserError(f"{self.key}: {cls.__name__}: {full_message(error)}") from error

    def _build(self, name: str, value: Any, args: tuple[Any, ...]) -> Any:
        if isinstance(value, list):
            return [self._build(name, item, args) for item in value]
        if _is_spec(value):
            return ClassSpec(self.key, value, self.trusted)(*args)
        if name in _FUNCTION_ARGUMENTS and isinstance(value, str):
            return self._import(value)
        return value

    def _import(self, path: str) -> Any:
        module_name, _, name = path.rpartition(".")
        in_library = module_name == LIBRARIES[self.key][0] and name[:1].isupper()
        if not (in_library or path in self.trusted):
            raise UserError(
                f"{self.key}: the checkpoint names {path}, which is not a class of "
                f"{LIBRARIES[self.key][0]}. If you trust that code, pass a config that names it."
            )
        try:
            module = importlib.import_module(module_name)
        except (ImportError, TypeError, ValueError) as error:
            raise UserError(f"{self.key}: cannot import {path}: {error}") from error
        if not hasattr(module, name):
            by_lower_case = {known.lower(): known for known in dir(module)}
            advice = did_you_mean(by_lower_case.get(name.lower(), name), dir(module))
            raise UserError(f"{self.key}: {module_name} has no {name}{advice}")
        return getattr(module, name)


class ClassSpecs:
    """The values of the three keys, merged from configs and the command line."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {OPTIMIZER: None, SCHEDULER: None, TRANSFORMS: []}
        self.trusted: set[str] = set()
        self._set_by_user: set[str] = set()

    def take_from_config(self, content: dict[str, Any], by_user: bool) -> dict[str, Any]:
        """Apply the config's entries for these keys, and return the rest of it."""
        rest: dict[str, Any] = {}
        for name, value in content.items():
            if name in ("model", "data") and isinstance(value, dict):
                items = value.items()
                rest[name] = {k: v for k, v in items if not self._take(f"{name}.{k}", v, by_user)}
            elif not self._take(str(name), value, by_user):
                rest[name] = value
        return rest

    def take_from_argv(self, argv: Sequence[str]) -> list[str]:
        """Apply the options for these keys, and return the other arguments."""
        rest, arguments = [], iter(argv)
        for argument in arguments:
            name, equals, text = argument.removeprefix("--").partition("=")
            if not (argument.startswith("--") and _key_of(name)):
                rest.append(argument)
                continue
            if not (text := text if equals else next(arguments, "")):
                raise UserError(f"{name}: expected a value")
            try:
                self._take(name, yaml.safe_load(text), by_user=True)
            except yaml.YAMLError as error:
                raise UserError(f"{name}: {text!r} is not valid YAML") from error
        return rest

    def specs(self, key: str) -> list[ClassSpec]:
        return [ClassSpec(key, value, self.trusted) for value in _as_list(self.values[key])]

    def check(self) -> None:
        """Check what the user wrote. What only a checkpoint names is not imported."""
        for key in self._set_by_user:
            for spec in self.specs(key):
                spec.check()

    def _take(self, name: str, value: Any, by_user: bool) -> bool:
        if not (key := _key_of(name)):
            return False
        if by_user:
            for text in strings_in(value):
                self.trusted.update((text, _full_path(key, text)))
            self._set_by_user.add(key)
        old, suffix = self.values[key], name.removeprefix(key)
        for part in reversed(suffix.split(".")[1:]):
            value = {part: value}
        if key != TRANSFORMS:
            self.values[key] = None if value is None else _merge(key, old, value)
        elif suffix.startswith("."):  # As in jsonargparse, an argument goes to the last item.
            self.values[key] = [*old[:-1], _merge(key, old[-1] if old else None, value)]
        else:
            new = [_merge(key, None, item) for item in _as_list(value)]
            self.values[key] = old + new if suffix == "+" else new
        return True


def strings_in(content: Any) -> Iterator[str]:
    """Every string among the values of a config, since any of them may name a class."""
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict | list):
        for item in content.values() if isinstance(content, dict) else content:
            yield from strings_in(item)


def _merge(key: str, old: dict[str, Any] | None, new: Any) -> dict[str, Any]:
    """`new` in its long form. It keeps the arguments of `old` unless it names another class."""
    if not isinstance(new, str | dict):
        raise UserError(f"{key}: expected a class name, or class_path and init_args, not {new!r}")
    new = {"class_path": new} if isinstance(new, str) else dict(new)
    path, init_args = new.pop("class_path", old and old["class_path"]), new.pop("init_args", None)
    if not isinstance(path, str):
        raise UserError(f"{key}: name its class first, with class_path or --{key} NAME")
    if not isinstance(init_args or {}, dict):
        raise UserError(f"{key}: init_args should hold keys")
    path = _full_path(key, path)
    spec = old if old and old["class_path"] == path else {"class_path": path, "init_args": {}}
    options = {k: new.pop(k) for k in _SCHEDULER_OPTIONS if k in new and key == SCHEDULER}
    arguments = _normalise(key, new | (init_args or {}))
    return spec | options | {"init_args": spec["init_args"] | arguments}


def _full_path(key: str, name: str) -> str:
    return name if "." in name else f"{LIBRARIES[key][0]}.{name}"


def _normalise(key: str, value: Any) -> Any:
    if _is_spec(value):
        return _merge(key, None, value)
    if isinstance(value, dict):
        return {str(name): _normalise(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normalise(key, item) for item in value]
    if not isinstance(value, str | int | float | None):
        raise UserError(f"{key}: {value} is not a number, a string or a list")
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _key_of(name: str) -> str | None:
    return next((k for k in LIBRARIES if re.fullmatch(rf"{re.escape(k)}(\+|\..+)?", name)), None)


def _is_spec(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
