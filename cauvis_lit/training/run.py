"""A run's folder: what is in it, who may write to it, and whether a command continues it."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from cauvis_lit.data.mirroring import choose_flip_probability
from cauvis_lit.data.sampler import run_length
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import as_yaml
from cauvis_lit.training.settings import LENGTH_KEYS, Settings, flatten
from cauvis_lit.utils.files import make_writable_folder, read_bytes
from cauvis_lit.utils.outputs import OutputFolder

RUNS = Path("checkpoints")

_HEADING = "# Written by cauvis-lit fit, at each start of this run.\n"
_MARKS = re.compile(rb'Written by cauvis-lit|"run_steps"')
_FREE = re.compile(
    r"data\.(root|num_workers|pixel_range|reader\.divided|domains(\..*)?)|model\.backbone\.weights",
    re.S,
)
_TRAINER = "max_epochs", "max_steps", "limit_train_batches", "limit_val_batches"
_SCHEDULE = *LENGTH_KEYS, "model.lr_drop_epochs", "model.lr_drop_fraction"


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metrics, self.lock = folder / "metrics.json", folder / ".lock"
        self.last, self.best = folder / "last.ckpt", folder / "best.ckpt"

    @classmethod
    def of(cls, settings: Settings) -> "Run":
        folder = settings.as_dict()["trainer"]["default_root_dir"]
        return cls(Path(folder).expanduser() if folder else RUNS / str(settings.name))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other jobs out. The lock ends with this process, however that ends."""
        make_writable_folder(self.folder)
        try:
            file = self.lock.open("w")
        except OSError as error:
            raise UserError(f"{self.lock}: cannot write it: {error.strerror}") from error
        with file:
            try:
                _lock(file.fileno())
            except (BlockingIOError, PermissionError) as error:
                raise UserError(f"{self.folder}: another job is using this run") from error
            except OSError:
                pass  # Some cluster filesystems have no locks.
            yield

    def checkpoint_to_resume(self) -> Checkpoint | None:
        if not self.last.exists():
            if kept := [path for path in (self.best, self.metrics) if path.exists()]:
                raise UserError(
                    f"{kept[0]}: a new run would replace this, and there is no last.ckpt to go on "
                    "from. Move it, or start anew with --trainer.default_root_dir DIR."
                )
            return None
        checkpoint = Checkpoint.read(self.last)
        if checkpoint.training is None:
            raise UserError(f"{self.last}: it holds weights only, so no run can go on from it")
        return checkpoint

    def ensure_best(self, last: Checkpoint) -> None:
        """The first `best.ckpt` follows the first `last.ckpt`, so that no kill leaves it alone."""
        if not self.best.exists():
            dataclasses.replace(last, path=self.best, training=None).write()

    @cached_property
    def outputs(self) -> OutputFolder:
        """For the config, the figures and the report."""
        return OutputFolder(self.folder, "fit")

    def claim_outputs(self) -> None:
        """A run may lack its record of them: it is older, or was copied without hidden files."""
        for name in ("config.yaml", "config.full.yaml", "metrics.json", "report.html"):
            path = self.folder / name
            if self.last.exists() and path.is_file() and _MARKS.search(read_bytes(path, 256)):
                self.outputs.adopt(name)
        self.outputs.claim(["metrics.json"])

    def write_config(self, settings: Settings) -> None:
        """Every setting, this folder among them. A user's own `config.yaml` here is left alone."""
        values, name = settings.as_dict(), self.outputs.free_name("config.yaml", "config.full.yaml")
        values["trainer"]["default_root_dir"] = str(self.folder.absolute())
        with self.outputs.writing(name) as file:
            file.write((_HEADING + as_yaml(values)).encode())

    def final_metrics(self, stamp: Mapping[str, Any]) -> dict[str, Any] | None:
        """The figures of all domains, if they hold these entries, which say what was scored."""
        try:
            metrics = json.loads(self.metrics.read_bytes())
            return metrics if stamp.items() <= metrics.items() else None
        except (OSError, ValueError, AttributeError):
            return None

    def refuse_changes(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Compare two results of `identity`. The length may change, and the rate's drop with it."""
        free = _SCHEDULE if any(before[key] != now[key] for key in LENGTH_KEYS) else ()
        changes = [
            f"the images or boxes of {key.removeprefix('fingerprint.')} have changed"
            if key.startswith("fingerprint.")
            else f"{key} was {before[key]}, and is now {now.get(key, 'not set')}"
            for key in before
            if before[key] != now.get(key, "not set") and key not in free
        ]
        if changes:
            raise UserError(
                f"{self.folder} holds another run: {'; '.join(changes)}.\n"
                "Undo that to go on with it, or start anew with --trainer.default_root_dir DIR; "
                f"for the same model, --start_from {self.last} keeps what it has learned."
            )

    def refuse_early_end(
        self, before: Mapping[str, Any], step: int, total_steps: int, steps_per_epoch: int
    ) -> None:
        """A new end must lie ahead, or the run would end without a step at the lower rate."""
        epochs, steps = (before[key] for key in LENGTH_KEYS)
        if step >= total_steps != run_length(epochs, steps, steps_per_epoch):
            raise UserError(
                f"{self.folder} has taken {step:,} steps, and cannot be shortened to "
                f"{total_steps:,}: trainer.max_epochs was {epochs} and trainer.max_steps {steps}.\n"
                f"Go on to a later end, in epoch {step // steps_per_epoch + 1} or after it, or "
                "start anew with --trainer.default_root_dir DIR."
            )


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def identity(
    settings: Mapping[str, Any], precision: str, fingerprints: Mapping[str, str]
) -> dict[str, Any]:
    """All that makes a run this run, by key."""
    trainer = {key: settings["trainer"][key] for key in _TRAINER}
    kept = {key: settings[key] for key in ("seed_everything", "start_from", "model", "data")}
    flat = flatten(
        kept
        | {
            "speed": {"compile": settings["speed"]["compile"]},
            "trainer": trainer | {"precision": precision},
            "fingerprint": fingerprints,
        }
    )
    if flat["model.lr_drop_epochs"] is not None:
        del flat["model.lr_drop_fraction"]  # It has no effect then.
    flip = "data.flip_probability"
    flat[flip] = choose_flip_probability(flat[flip], flat["data.classes"] or ())
    return {key: value for key, value in flat.items() if not _FREE.fullmatch(key)}
