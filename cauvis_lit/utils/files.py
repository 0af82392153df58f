"""Reading files up to a size limit, walking folders, and writing files atomically."""

import os
import tempfile
import zlib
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


def walk_files(folder: Path, skipped: Path | None = None) -> Iterator[Path]:
    """All files below the folder, following links. Hidden files and `skipped` are left out."""

    def fail(error: OSError) -> None:
        raise UserError(f"{error.filename}: {error.strerror}")

    seen = {(skipped or folder).resolve()} - {folder.resolve()}
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which replaces `path` once it is complete and synced to disk."""
    path = path.resolve()
    # A rename is atomic within one folder. The name is shortened to stay within the limit.
    partial = path.with_name(f".{path.name[:50]}.{zlib.crc32(os.fsencode(path.name)):x}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"{path}: cannot write it: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def make_writable_folder(folder: Path) -> None:
    """Create the folder and test it, so that a run does not fail only after hours of work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{folder}: cannot write into this folder: {error.strerror}") from error
