"""Reading a run's log. Whatever has happened to it, the report is still written."""

import csv
import io
from collections import defaultdict
from pathlib import Path

from cauvis_lit.errors import UserError
from cauvis_lit.utils.files import read_bytes

History = dict[str, dict[int, float]]  # A column's name gives its values by step.

_LOG_MIB, _LARGEST = 64, 1e15


def read_history(run: Path) -> tuple[History, list[str]]:
    """The newest log's columns, and what was left out. Older logs are those of other runs."""
    history: History = defaultdict(dict)
    paths = run.glob("logs/version_*/metrics.csv")
    if not (path := max(paths, key=lambda path: (len(str(path)), path), default=None)):
        return {}, ["There is no logs/version_*/metrics.csv beside the checkpoint."]
    try:
        text = read_bytes(path, _LOG_MIB).decode("utf-8-sig", "replace")
    except UserError as error:  # The page is shared, so the path stays here.
        return {}, [f"{path.relative_to(run)}{str(error).removeprefix(str(path))}."]
    # A last line without its end may have been cut off.
    rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
    try:
        for row in rows:
            step = int(row.pop("step"))
            for name, cell in row.items():
                if cell and abs(float(cell)) < _LARGEST:  # Nor NaN.
                    history[name][step] = float(cell)
    except (KeyError, TypeError, ValueError, csv.Error):
        problem = f"line {rows.reader.line_num} is not as fit writes it, so the curves end there"
        return dict(history), [f"{path.relative_to(run)}: {problem}."]
    return dict(history), []
