"""A plan: the settings of a run without a config, and how they are printed and recorded."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cauvis_lit.errors import UserError
from cauvis_lit.training.config_files import flatten

DEFAULT_CONFIG, QUICK_CONFIG = "custom_small", "custom_quick"
_LENGTH_KEYS = "trainer.max_steps", "trainer.max_epochs", "trainer.check_val_every_n_epoch"
QUERIES = {QUICK_CONFIG: 300, "custom_small": 100, "custom_base": 300, "custom_large": 900}
"""The configs that a plan chooses from, with their own numbers of queries."""

_KEYS = {*_LENGTH_KEYS, "data.image_size", "data.tile_size", "data.batch_size", "trainer.precision"}
_KEYS |= {"data.crop_size", "model.head.queries", "model.max_detections"}
_VALIDATION_SHARE, _MAX_VALIDATIONS = 0.06, 6


class Length(NamedTuple):
    steps: int
    interval: int  # The epochs between two validations.

    @classmethod
    def of(cls, steps: int, epoch: int, step_s: float, validation_s: float) -> "Length":
        """With as many validations as take a small share of the time. An epoch is in steps."""
        count = min(max(1, _VALIDATION_SHARE * steps * step_s // validation_s), _MAX_VALIDATIONS)
        return cls(steps, math.ceil(steps / epoch / count))

    def validations(self, epoch: int) -> int:
        return math.ceil(self.steps / epoch / self.interval)

    def as_settings(self) -> dict[str, int]:
        return dict(zip(_LENGTH_KEYS, (self.steps, -1, self.interval), strict=True))


@dataclass
class Plan:
    """A packaged config, and the settings that change in it.

    Attributes:
        reasons: Why, for `config` and for some of the keys.
        minutes: The expected time, if it is known.
        given: The keys that the user has set.
    """

    config: str = DEFAULT_CONFIG
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    minutes: float | None = None
    given: list[str] = field(default_factory=list)

    @classmethod
    def from_record(cls, record: Any, path: Path) -> "Plan":
        """The plan that a checkpoint holds. It becomes a command line, so it may name no class."""
        match record:
            case None:  # The run was started with a config.
                return cls()
            case {"config": str(config), "settings": dict(settings)} if config in QUERIES:
                if settings.keys() <= _KEYS:
                    return cls(config, settings)
        raise UserError(f"{path}: a damaged checkpoint: its plan has unknown settings")

    def as_record(self) -> dict[str, Any]:
        return {"config": self.config, "settings": self.settings}

    def set(self, key: str, value: Any, reason: str = "") -> None:
        self.settings[key], self.reasons[key] = value, reason

    def flags(self) -> dict[str, str]:
        """The planned settings by key, without those that the user's own keys replace."""
        replaced = set(self.given)
        if replaced & {"minutes", "trainer.max_epochs", "trainer.limit_train_batches"}:
            replaced.update(_LENGTH_KEYS)
        return {
            key: f"--{key}={list(value) if isinstance(value, tuple) else value}".replace(" ", "")
            for key, value in self.settings.items()
            if key not in replaced
        }

    def as_json(self) -> dict[str, Any]:
        settings = {key: self.settings[key] for key in self.flags()}
        minutes = self.minutes if "trainer.max_steps" in settings else None
        return {"config": self.config, "settings": settings, "minutes": minutes}

    def describe(self) -> str:
        flags = {"config": f"--config={self.config}"} | self.flags()
        lines = [f"  {flag:42} {self.reasons[key]}".rstrip() for key, flag in flags.items()]
        if minutes := self.as_json()["minutes"]:
            lines.append(f"It should take about {minutes:,.0f} minutes; --minutes N changes that.")
        return "\n".join(["The plan for this data and this machine:", *lines])


def keys_in(overrides: Sequence[str]) -> set[str]:
    """The settings that a command line names, also within a value that is a JSON object."""
    named: dict[str, Any] = {}
    for argument, following in zip(overrides, [*overrides[1:], ""], strict=False):
        if argument.startswith("--"):
            key, _, value = argument[2:].partition("=")
            named[key] = None
            with suppress(ValueError, RecursionError):
                named[key] = json.loads(value or following) or None
    return {key.replace(".init_args", "") for key in flatten(named)}
