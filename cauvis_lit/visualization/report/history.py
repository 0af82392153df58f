"""Reading a run's log for the report, which is written even if the log is missing or damaged."""

import csv
from collections import defaultdict
from pathlib import Path

History = dict[str, dict[int, float]]  # By column, then by step.


def read_history(run: Path) -> tuple[History, str]:
    """The columns of the newest log, and a sentence on what could not be read, if anything."""
    paths = run.glob("logs/version_*/metrics.csv")
    if not (path := max(paths, key=lambda path: (len(str(path)), path), default=None)):
        return {}, "There is no logs/version_*/metrics.csv beside the checkpoint."
    history: History = defaultdict(dict)
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            # A crash can cut the last line short.
            for row in csv.DictReader(line for line in file if line.endswith("\n")):
                step = int(row.pop("step"))
                for name, cell in row.items():
                    if cell and abs(float(cell)) < 1e15:  # Also false for NaN.
                        history[name][step] = float(cell)
    except (OSError, KeyError, TypeError, ValueError, csv.Error):
        # The path is relative, because users share the report.
        return dict(history), f"{path.relative_to(run)} is damaged, so the curves are incomplete."
    return dict(history), ""
