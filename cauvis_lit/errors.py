"""Errors that commands report in a line or two, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class UserError(Exception):
    """A problem that the user can fix. The message names the file or key, and the cause."""

    status = 1


class LostRank(UserError):
    """Another rank has ended. The status lets a job script tell this rank from the failed one."""

    status = 75


class Stopped(Exception):
    """The command has saved its work and stopped early, on a signal or a time limit."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def full_message(error: BaseException) -> str:
    """A library's whole message. Its remedy is often in the last line."""
    return str(error).strip() or type(error).__name__


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of an error message that suggests the closest known name, if any is close.

    Dotted names also match by their last part, so `lr` suggests `model.lr`.
    """
    known = list(known)
    by_last_part = {key.rpartition(".")[2]: key for key in reversed(known)}
    group, _, last = name.rpartition(".")
    siblings = {key.rpartition(".")[2]: key for key in known if key.rpartition(".")[0] == group}
    for text, names, cutoff in (
        (last, siblings, 0.75),
        (name, dict(zip(known, known, strict=True)), 0.85),
        (last, by_last_part, 0.7),
    ):
        if close := get_close_matches(text, list(names), 1, cutoff):
            return f"; did you mean {names[close[0]]}?"
    return ""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise UserError(
            f"{extra} needs {missing[0]}, which is an extra: "
            f'in the clone, run pip install ".[{extra}]"'
        )


def require_positive(group: str, **settings: float) -> None:
    for name, value in settings.items():
        if not 0 < value < float("inf"):
            raise UserError(f"{group}.{name}: {value} is not a number above 0")


def require_not_negative(group: str, **settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value < float("inf"):
            raise UserError(f"{group}.{name}: {value} is not a number of 0 or more".lstrip("."))


def require_fraction(group: str, **settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value <= 1:
            raise UserError(f"{group}.{name}: {value} is not from 0 to 1")
