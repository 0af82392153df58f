"""What is wrong with the data, or odd about it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

ERROR = "errors"


class Problem(NamedTuple):
    """All but errors are mended or left out, and counted by kind."""

    kind: str  # Reads well before a count, as in "boxes without area: 2".
    file: str
    detail: str = ""
    number: int = 1  # Of such images or boxes; 0 for a remark about a whole split.

    @classmethod
    def error(cls, message: object) -> "Problem":
        """From a message that begins with its file, as a `UserError` does."""
        file, _, cause = str(message).partition(": ")
        return cls(ERROR, file, cause)

    @classmethod
    def remark(cls, file: object, text: str) -> "Problem":
        return cls("remarks", str(file), text, 0)

    def __str__(self) -> str:
        return printable(f"{self.file}: {self.detail}" if self.detail else self.file)


def printable(text: str) -> str:
    """With escapes for what a terminal would obey, or could not show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(counts: Mapping[str, int], file: str) -> list[Problem]:
    """From how often each kind of problem was met in a file."""
    return [Problem(kind, file, number=count) for kind, count in counts.items() if count]


def errors_among(problems: Iterable[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.kind == ERROR]


def by_kind(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    """Each problem once, though several splits may carry it. Errors come last, to be seen."""
    kinds: dict[str, list[Problem]] = {}
    for problem in dict.fromkeys(problems):
        kinds.setdefault(problem.kind, []).append(problem)
    return dict(sorted(kinds.items(), key=lambda item: (item[0] == ERROR, item[0] != "remarks")))
