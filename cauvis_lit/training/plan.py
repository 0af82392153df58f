"""Without a config, `fit` chooses its settings from the data and the machine."""

import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cauvis_lit.data.base import BaseDetectionData
from cauvis_lit.data.statistics import Statistics
from cauvis_lit.errors import UserError
from cauvis_lit.sizes import Size, width_and_height
from cauvis_lit.training.machine import Machine

DEFAULT_CONFIG, QUICK_CONFIG = "custom_small", "custom_quick"
_LENGTH_KEYS = "trainer.max_steps", "trainer.max_epochs", "trainer.check_val_every_n_epoch"
QUERIES = {QUICK_CONFIG: 300, "custom_small": 100, "custom_base": 300, "custom_large": 900}
"""The configs that a plan chooses from, with their own numbers of queries."""

_KEYS = {*_LENGTH_KEYS, "data.image_size", "data.tile_size", "data.batch_size", "trainer.precision"}
_KEYS |= {"data.crop_size", "model.head.queries", "model.max_detections"}
_PATCH = 16
# The pixels that small objects should have in the input; the fewest; and those in a tile.
_WANTED, _LEAST, _IN_TILES = 16, 5, 10
_CPU_SIDES, _GPU_SIDES = (256, 640), (512, 896)  # The least and most, of a square of equal area.
_MIN_CROP = 320, 240
_MAX_CROP_SHARE = 0.75  # Of the input's area. A larger crop would save little.
_MAX_SCORING_SHARE = 0.3  # Of the training time. On a CPU, the input shrinks until this holds.
_MIN_IMAGES_SEEN = 1500  # On a CPU, the input shrinks until there is time for this many.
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
            key: f"--{key}={value if isinstance(value, str) else json.dumps(value)}".replace(
                " ", ""
            )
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
    """The settings that a command line names."""
    options = (argument[2:] for argument in overrides if argument.startswith("--"))
    return {option.partition("=")[0].replace(".init_args", "") for option in options}


def make_plan(
    data: BaseDetectionData,
    machine: Machine,
    given: Collection[str],
    minutes: float | None = None,
    config: str | None = None,
) -> Plan:
    """The same data and the same kind of machine always give the same plan.

    Args:
        data: With the user's own settings, which the rest of the plan then suits.
        machine: Where the run will train.
        given: The keys of those settings.
        minutes: The time that the user allows.
        config: The one that suits the weights of `start_from`.
    """
    plan, images = Plan(given=sorted(given)), len(data.training_split)
    stats = Statistics(data.training_split)
    # On two cores: 7 minutes for 25 images, and half an hour for 1,000.
    seconds = 60 * (minutes * machine.speed if minutes else 1.9 * images**0.4)
    plan.config, plan.reasons["config"] = (
        (config, "as in start_from") if config else _choose_config(machine, images, given)
    )
    size, tile = _plan_input(plan, data, stats, machine, seconds)
    whole = math.prod(width_and_height(size))
    _plan_crowds(plan, stats, tile, whole)
    crop = None if tile else _crop_for(size, plan, data, stats)
    if crop:
        plan.set("data.crop_size", crop, "the objects fit in crops, which train faster")
    pixels = math.prod(width_and_height(crop or size))
    boxes = stats.boxes(tile)[0] * pixels / whole

    batch = data.batch_size if "data.batch_size" in given else 8
    if not machine.gpu_gib:
        if "data.batch_size" not in given:
            batch = 2 if seconds / machine.step_seconds(pixels, 2, boxes) < 3000 else 4
            plan.set("data.batch_size", batch, "a short run learns more from small steps")
        if machine.bf16:
            plan.set("trainer.precision", "bf16-mixed", "this CPU is faster in bf16")

    epoch, step = math.ceil(images / batch), machine.step_seconds(pixels, batch, boxes)
    on_cpu, on_gpu = max(epoch, int(round(seconds / step, -1))), max(12 * epoch, 1500)
    steps = on_gpu if machine.gpu_gib else on_cpu
    # Extra domains are left out, because adding one must not change a run.
    inference = stats.tiles(tile) * machine.inference_seconds(whole)
    validation = len(next(iter(data.domains.values()))) * inference
    length = Length.of(steps, epoch, step, validation)
    for key, value in length.as_settings().items():
        plan.set(key, value)
    plan.reasons["trainer.max_steps"] = f"{steps / epoch:,.1f} epochs of {images:,} images"
    if not machine.gpu_gib:
        scorings = (
            length.validations(epoch) * validation
            + sum(map(len, data.domains.values())) * inference
        )
        plan.minutes = max(1, (steps * step + scorings) / machine.speed / 60)
    return plan


def _choose_config(machine: Machine, images: int, given: Collection[str]) -> tuple[str, str]:
    """The config, and the reason for it."""
    if machine.gpu_gib >= 20 and images >= 2000:
        return "custom_large", "DINOv2-L, for a large GPU and much data"
    if machine.gpu_gib:
        return "custom_base", "DINOv2-B; L needs 20 GiB and 2,000 images"
    if any(re.fullmatch(r"model\.head(\.class_path|\.denoiser.*)?", key) for key in given):
        return DEFAULT_CONFIG, "DINOv2-S, as there is no GPU"
    return QUICK_CONFIG, "DINOv2-S and a light head, as there is no GPU"


def _plan_input(
    plan: Plan,
    data: BaseDetectionData,
    stats: Statistics,
    machine: Machine,
    seconds: float,
) -> tuple[Size, Size | None]:
    """The input's size and the tiles' size."""
    given = plan.given
    least, most = _GPU_SIDES if machine.gpu_gib else _CPU_SIDES
    if "data.image_size" in given or "data.longest_side" in given:
        return data.image_size, data.tile_size
    native = stats.pixels**0.5
    if data.tile_size:
        width, height = width_and_height(data.tile_size)
        view, aspect = min(native, (width * height) ** 0.5), width / height
    else:
        view, aspect = native, stats.aspect
    side = max(least, min(_WANTED * view / (stats.small * native), view, most))

    def fits_the_time(size: Size) -> bool:
        trained = None if data.tile_size else _crop_for(size, plan, data, stats)
        whole, pixels = (math.prod(width_and_height(x)) for x in (size, trained or size))
        seen = 2 * seconds / machine.step_seconds(pixels, 2, stats.boxes()[0] * pixels / whole)
        # The source domain is scored at least twice.
        scoring = 2 * len(next(iter(data.domains.values()))) * machine.inference_seconds(whole)
        return seen >= _MIN_IMAGES_SEEN and scoring <= _MAX_SCORING_SHARE * seconds

    while not machine.gpu_gib and side > least and not fits_the_time(_shaped(side, aspect)):
        side = max(least, side - _PATCH)

    small = stats.small * native * side / view
    if small < _LEAST and native > 1.5 * side and "data.tile_size" not in given:
        tile = round(least / min(1, _IN_TILES / (stats.small * native)))
        plan.set("data.image_size", least)
        plan.set(
            "data.tile_size", tile, f"without tiles, small objects would have {small:.1f} pixels"
        )
        return least, tile
    size = _shaped(side, aspect)
    plan.set("data.image_size", size, f"the images' shape; small objects have {small:.0f} pixels")
    return size, data.tile_size


def _shaped(side: float, aspect: float) -> Size:
    """About the area of a square of this side, in whole patches."""
    root = np.clip(aspect, 1 / 8, 8) ** 0.5
    width, height = (_PATCH * round(side * factor / _PATCH) for factor in (root, 1 / root))
    return width if width == height else (width, height)


def _crop_for(size: Size, plan: Plan, data: BaseDetectionData, stats: Statistics) -> Size | None:
    """The smallest crop that holds nearly every object, if that is worth while."""
    if "data.crop_size" in plan.given:
        return data.crop_size
    # The user's transforms may count on whole images.
    needs_whole = any(
        key.startswith(("data.transforms", "data.longest_side")) for key in plan.given
    )
    if plan.config != QUICK_CONFIG or needs_whole:
        return None
    whole = np.array(width_and_height(size))
    sides = _PATCH * np.ceil(np.maximum(stats.large * whole, _MIN_CROP) / _PATCH).astype(int)
    width, height = np.minimum(sides, whole).tolist()
    return (width, height) if width * height <= _MAX_CROP_SHARE * whole.prod() else None


def _plan_crowds(plan: Plan, stats: Statistics, tile: Size | None, pixels: int) -> None:
    """Enough queries and detections. Each query starts from a cell, of which a patch has five."""
    in_view, in_image = stats.boxes(tile)[1], stats.boxes()[1]
    per_box = (
        4 if plan.config == QUICK_CONFIG else 1.25
    )  # The light head finds an object several times.
    queries = min(_hundreds(per_box * in_view), 3000, 5 * pixels // _PATCH**2)
    if queries > QUERIES[plan.config]:
        plan.set("model.head.queries", queries, f"a crowded input has {in_view:,} boxes")
    if (detections := max(_hundreds(2 * in_image), queries)) > 300:
        plan.set("model.max_detections", detections, f"a crowded image has {in_image:,} boxes")


def _hundreds(count: float) -> int:
    return 100 * math.ceil(count / 100)
