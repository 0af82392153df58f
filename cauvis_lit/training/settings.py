"""Settings: the command line over configs over a checkpoint, and the objects that they describe."""

import argparse
import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
from jsonargparse import ArgumentParser, Namespace

from cauvis_lit.data import DetectionData
from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.errors import UserError
from cauvis_lit.training.allowlist import check_classes, named_classes
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import find_config, read_config
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.speed.options import Speed

LENGTH_KEYS = "trainer.max_epochs", "trainer.max_steps"

# The Trainer's arguments that the program sets itself, or that would undo what it promises.
_NOT_SETTINGS: set[str | int] = {
    "accumulate_grad_batches",
    "barebones",
    "enable_checkpointing",
    "fast_dev_run",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_predict_batches",
    "limit_test_batches",
    "min_epochs",
    "min_steps",
    "model_registry",
    "overfit_batches",
    "plugins",
    "reload_dataloaders_every_n_epochs",
    "use_distributed_sampler",
    "val_check_interval",
}


class Settings:
    """Every key with its value.

    Args:
        configs: Paths, or names of packaged configs. A later one wins.
        overrides: Words of a command line, such as `["--model.lr", "2e-4"]`.
        checkpoint: Where the model and data settings start from.
    """

    def __init__(
        self,
        configs: Sequence[str] = (),
        overrides: Sequence[str] = (),
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._parser = _make_parser()
        self._values = self._parser.get_defaults()
        self._keys = list(self._values.keys())
        files = [(path, read_config(path)) for path in map(find_config, configs)]
        self.name = files[-1][0].stem if files else None
        if checkpoint:
            trusted = named_classes([content for _, content in files])
            check_classes(checkpoint.settings, trusted, checkpoint.path)
            data = checkpoint.settings["data"] | {"domains": None}  # See `_inherit_domains`.
            files.insert(0, (checkpoint.path, checkpoint.settings | {"data": data}))
        for path, content in files:
            with _explained(f"{path}: "):
                # A layer may be incomplete, so the whole is checked once, below.
                self._values = self._parser.parse_object(
                    copy.deepcopy(content), self._values, _skip_validation=True
                )
                if unknown := self._unknown_keys():
                    is_group = any(key.startswith(f"{unknown[0]}.") for key in self._keys)
                    cause = "should hold keys" if is_group else "no such key"
                    raise UserError(f"{path}: {unknown[0]}: {cause}")
        with _explained(""):
            self._values = self._parser.parse_args(list(overrides), self._values)
        self._data: DetectionData | None = None
        if checkpoint:
            self._inherit_domains(checkpoint)
            for key in ("classes", "pixel_range"):  # Other data's would not suit the weights.
                if self._values.data[key] is None:
                    self._values.data[key] = checkpoint.settings["data"].get(key)
        if not 0 <= self.seed < 2**32:
            raise UserError(f"seed_everything: {self.seed} is not from 0 to 4294967295")

    @property
    def seed(self) -> int:
        return self._values.seed_everything

    def as_dict(self) -> dict[str, Any]:
        """Plain values, with the locations of files made absolute.

        For a new run they hold what was found in the data, if that is at hand.
        """
        values = _plain(self._parser, self._values)
        data, backbone = values["data"], values["model"]["backbone"].get("init_args", {})
        domains = [(data["domains"], name) for name in data["domains"] or ()]
        for group, key in ((data, "root"), (backbone, "weights"), *domains):
            if group.get(key):
                group[key] = _absolute(group[key])
        found = self.data()
        data["pixel_range"] = list(found.pipeline.pixel_range or ()) or None
        if data["classes"] is not None or found.at_hand:
            data["classes"] = list(found.classes)
        return values

    def completed(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """These values with the checkpoint's model and data, where newer keys have defaults."""
        values, parser = self.as_dict(), _make_parser()
        check_classes(checkpoint.settings, named_classes(values), checkpoint.path)
        with _explained(f"{checkpoint.path}: "):
            stored = _plain(parser, parser.parse_object(copy.deepcopy(checkpoint.settings)))
        return values | {key: stored[key] for key in ("start_from", "model", "data")}

    def data(self) -> DetectionData:
        """The same object each time, so that the labels are read once."""
        if self._data is None:
            self._data = DetectionData(**self._arguments("data"), seed=self.seed)
            trainer = self._values.trainer
            self._data.max_epochs, self._data.max_steps = trainer.max_epochs, trainer.max_steps
        return self._data

    def module(self, **backbone: Any) -> DetectionModule:
        """A new module, the same for the same seed. `backbone` overrides those of its arguments."""
        lightning.seed_everything(self.seed, verbose=False)
        arguments, data = self._arguments("model"), self.data()
        make: Callable[..., Any] = arguments["backbone"]
        known = self._values.model.backbone.get("init_args", {})
        backbone = {key: value for key, value in backbone.items() if key in known}
        arguments["backbone"] = lambda size: make(size, **backbone)
        return DetectionModule(len(data.classes), data.image_size, **arguments)

    def speed(self) -> Speed:
        speed = Speed(**self._arguments("speed"))
        for key in ("compile", "cuda_graphs"):
            if getattr(speed, key) and self._values.data.longest_side:
                raise UserError(f"speed.{key}: with data.longest_side, each batch has a new shape")
        return speed

    def keep_choices_of(self, run: Mapping[str, Any]) -> None:
        """What is left to the program stays as it was in this run's `identity`, on any machine."""
        if self._values.trainer.precision is None:
            self._values.trainer.precision = run.get("trainer.precision")
        same_length = all(self._values[key] == run.get(key) for key in LENGTH_KEYS)
        if same_length and self._values.model.lr_drop_epochs is None:
            self._values.model.lr_drop_epochs = run.get("model.lr_drop_epochs")
        size = run.get("data.device_batch_size")
        if size and self._values.data.device_batch_size is None:
            self._values.data.device_batch_size = self.data().device_batch_size = size
            self.data().automatic_passes = False

    def trainer_arguments(self) -> dict[str, Any]:
        return self._arguments("trainer")

    def _arguments(self, group: str) -> dict[str, Any]:
        with _explained(f"{group}: "):
            built = self._parser.instantiate(Namespace({group: self._values[group].clone()}))
        return dict(vars(built[group]))

    def _inherit_domains(self, checkpoint: Checkpoint) -> None:
        """A checkpoint's further domains go with its data, and not with another root."""
        before, data = checkpoint.settings["data"], self._values.data
        same_root = data.root and _absolute(data.root) == before.get("root")
        if same_root and isinstance(before.get("domains"), dict) and data.domains != {}:
            kept = {str(name): str(folder) for name, folder in before["domains"].items()}
            data.domains = kept | (data.domains or {})

    def _unknown_keys(self) -> list[str]:
        prefixes = tuple(f"{key}." for key in self._keys)
        return [key for key in self._values.keys() if not f"{key}.".startswith(prefixes)]  # noqa: SIM118


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their keys on the command line."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _plain(parser: ArgumentParser, values: Namespace) -> dict[str, Any]:
    return json.loads(parser.dump(values, format="json", skip_unset=False))


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _make_parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False, add_help=False, allow_abbrev=False)
    parser.add_argument("--seed_everything", type=int, default=0)
    parser.add_argument("--save_every_minutes", type=float, default=5.0)
    parser.add_argument("--start_from", type=str | None, default=None)
    groups: dict[str, tuple[type, set[str | int]]] = {
        "model": (DetectionModule, {"classes", "image_size"}),
        "data": (DetectionData, {"seed"}),
        "speed": (Speed, set()),
        "trainer": (lightning.Trainer, _NOT_SETTINGS),
    }
    for name, (kind, skip) in groups.items():
        parser.add_class_arguments(kind, name, skip=skip, instantiate=False)
    parser.set_defaults({"trainer.max_epochs": 12})
    return parser


@contextmanager
def _explained(where: str) -> Iterator[None]:
    try:
        yield
    except (argparse.ArgumentError, ImportError, TypeError, ValueError) as error:
        raise UserError(where + _key_and_cause(str(error))) from error


def _key_and_cause(account: str) -> str:
    """Cut down jsonargparse's account of every type that it tried."""
    keys = re.findall(r'Parser key "([^"]+)"', account)
    if found := re.search(r"(?:[Oo]ption '|unrecognized arguments: -*)([^'\s=]+)", account):
        keys += [*re.findall(r"Group '([^']+)'", account), found[1]]
        cause = "no such key"
    else:
        lines = [
            re.sub(r"^Type .*callable class: |\. Got value: (Namespace|{).*", "", line.strip(" -"))
            for line in account.splitlines()
        ]
        framing = r"Parser key|Does not validate|Subtypes:|Errors:|Given value|Problem with given"
        causes = [line for line in lines if line and not re.match(framing, line)]
        # What a class said is worth more than which other types the value does not have.
        cause = min(causes or [account], key=lambda line: line.startswith("Expected a <class"))
        if found := re.fullmatch(r"Expected a <class '(\w+)'>\. Got value: (.*)", cause):
            cause = f"{found[2]!r} is not a valid {found[1]}"
    if keys == ["trainer.precision"]:  # Lightning's type allows more than we offer.
        cause = f"use one of {', '.join(DTYPES)}"
    return f"{'.'.join(keys)}: {cause}" if keys else cause
