"""The run's CSV log. A resumed run truncates it to its checkpoint, and appends to it."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from cauvis_lit.errors import UserError
from cauvis_lit.training.private_apis import continue_tensorboard_log
from cauvis_lit.utils.files import make_writable_folder, read_bytes, replacing

_MAX_MIB = 1024


class RunLog(Logger):
    """Lightning's `CSVLogger` cannot append: it starts a new file, or deletes the existing one."""

    def __init__(self, run: Path, others: Sequence[Logger]) -> None:
        super().__init__()
        self._folder, self._version, self._rows = run / "logs", 0, 0
        self._columns: list[str] = []
        self._boards = [logger for logger in others if isinstance(logger, TensorBoardLogger)]

    @property
    def name(self) -> str:
        return "logs"

    @property
    def version(self) -> int:
        return self._version

    @property
    def path(self) -> Path:
        return self._folder / f"version_{self._version}" / "metrics.csv"

    def position(self) -> dict[str, Any]:
        boards = [board.version for board in self._boards]
        return {"version": self._version, "rows": self._rows, "boards": boards}

    def rewind(self, step: int, position: Mapping[str, Any] | None) -> None:
        """Drop what was logged after the checkpoint of this step, since it will be logged again."""
        if position is None:  # A new run keeps the logs of earlier runs.
            numbers = (
                path.name.removeprefix("version_") for path in self._folder.glob("version_*")
            )
            version = 1 + max(map(int, filter(str.isdecimal, numbers)), default=-1)
            position = {"version": version, "rows": 0, "boards": []}
        self._version = int(position["version"])
        if self.path.exists():
            self._write(self._read()[: position["rows"]])
        for board, version in zip(self._boards, position["boards"], strict=False):
            continue_tensorboard_log(board, version, step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step} | {_as_text(name): float(value) for name, value in metrics.items()}
        if not (row.keys() <= set(self._columns) and self.path.exists()):
            self._write([*self._read(), row])
            return
        try:
            with self.path.open("ab") as file:
                file.write(self._lines([row]))
        except OSError as error:
            raise UserError(f"{self.path}: cannot write it: {error.strerror}") from error
        self._rows += 1

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run's `config.yaml` holds them."""

    def _read(self) -> list[dict[str, Any]]:
        content = read_bytes(self.path, _MAX_MIB) if self.path.exists() else b""
        rows = csv.DictReader(io.StringIO(content.decode("utf-8-sig", "replace"), newline=""))
        return [{name: cell for name, cell in row.items() if name and cell} for row in rows]

    def _write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        make_writable_folder(self.path.parent)
        with replacing(self.path) as file:
            file.write(self._lines([{name: name for name in self._columns}, *rows]))
        self._rows = len(rows)

    def _lines(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns).writerows(rows)
        return text.getvalue().encode()


def _as_text(name: str) -> str:
    """A spreadsheet would take a domain named `=1+1` for a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
