"""Reading small files within a limit, and writing files so that no crash leaves half of one."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cauvis_lit.errors import UserError


def read_bytes(path: Path | str, limit_mib: int) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            if size > limit_mib * 2**20:
                raise UserError(f"{path}: larger than the limit of {limit_mib} MiB")
            return file.read(size or limit_mib * 2**20)  # A pipe has no size.
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")  # A rename is atomic within one folder.
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"{path}: cannot write it: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def make_writable_folder(folder: Path) -> None:
    """Find out now, and not after hours of work, whether results can be kept there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{folder}: cannot write into this folder: {error.strerror}") from error
