"""What commands report in a line or two, without a traceback."""

from importlib.util import find_spec


class UserError(Exception):
    """Something that the user can mend. The message names the file or key, and the cause."""

    status = 1


class LostRank(UserError):
    """Another rank has ended. Its own status lets a job script tell this rank from that one."""

    status = 75


class Stopped(Exception):
    """The run was saved and has stopped before its end, as it was asked to."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def full_message(error: BaseException) -> str:
    """A library's whole message. Its remedy is often in the last line."""
    return str(error).strip() or type(error).__name__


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
