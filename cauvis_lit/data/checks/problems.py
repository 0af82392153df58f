"""Errors, repairs and remarks about the data."""

from collections.abc import Iterable
from typing import NamedTuple

ERROR = "errors"


class Problem(NamedTuple):
    """Errors stop a run. Other problems are repaired or left out, and counted by kind."""

    kind: str  # It should read well before a count, as in "boxes without area: 2".
    file: str
    detail: str = ""
    number: int = 1  # How many images or boxes have it, or 0 for a remark.

    @classmethod
    def error(cls, message: object) -> "Problem":
        """Converts a message that begins with its file, as that of a `UserError` does."""
        file, _, cause = str(message).partition(": ")
        return cls(ERROR, file, cause)

    @classmethod
    def remark(cls, file: object, text: str) -> "Problem":
        return cls("remarks", str(file), text, 0)

    def __str__(self) -> str:
        return printable(f"{self.file}: {self.detail}" if self.detail else self.file)


def printable(text: str) -> str:
    """Escapes control characters and others that a terminal cannot show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def errors_among(problems: Iterable[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.kind == ERROR]


def by_kind(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    """Groups the problems, without repeats. Remarks come first and errors last."""
    kinds: dict[str, list[Problem]] = {}
    for problem in dict.fromkeys(problems):
        kinds.setdefault(problem.kind, []).append(problem)
    return dict(sorted(kinds.items(), key=lambda item: (item[0] == ERROR, item[0] != "remarks")))
