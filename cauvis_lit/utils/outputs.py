"""Output folders. A command replaces only files that it wrote, and that have not changed since.

A hidden record in each folder has one line of JSON for each write: name, command and checksum.
"""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from cauvis_lit.errors import UserError
from cauvis_lit.utils.files import make_writable_folder, read_bytes, replacing

RECORD = ".cauvis-lit-outputs"
_RECORD_MIB = 4096


class OutputFolder:
    """Files are named by their paths within the folder."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.command = path, command
        self._record = _read_record(path)

    def claim(self, names: Iterable[str]) -> None:
        """Check, before the work starts, that its results can be written under these names."""
        for name in names:
            if not self.may_replace(name):
                raise UserError(
                    f"{self.path / name}: {self.command} would replace this file, and has no "
                    "record of writing it as it is now. Move it, or write somewhere else."
                )
        make_writable_folder(self.path)

    def free_name(self, *names: str) -> str:
        """The first of these names that may be written, or else the last with a number added."""
        stem, suffix = os.path.splitext(names[-1])  # noqa: PTH122
        return next(
            filter(self.may_replace, chain(names, (f"{stem}-{n}{suffix}" for n in count(2))))
        )

    def may_replace(self, name: str) -> bool:
        if not os.path.lexists(path := self.path / name):
            return True
        digest = _digest(path)
        return digest == _EMPTY or (self.command, digest) in self._record.get(name, ())

    def adopt(self, name: str) -> None:
        """Record an existing file as this command's own, unless the record already lists it."""
        if name not in self._record:
            self._add_to_record(name, _digest(self.path / name))

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """The record is updated before the rename, so after a kill it lists both versions."""
        if not (path := self.path / name).parent.is_dir():
            make_writable_folder(path.parent)
        with replacing(path) as file:
            yield file
            file.flush()
            self._add_to_record(name, _digest(Path(file.name)))

    def write_json(self, name: str, content: object) -> None:
        with self.writing(name) as file:
            file.write(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")

    def read_json(self, name: str) -> dict[str, Any]:
        """The content of a file that the command has claimed, or {} if there is none yet."""
        path = self.path / name
        return json.loads((path.exists() and read_bytes(path, 64)) or "{}")

    def save_picture(self, name: str, picture: Image.Image) -> None:
        kind = Image.registered_extensions()[Path(name).suffix.lower()]
        options = {"PNG": {"compress_level": 1}, "JPEG": {"quality": 90}}.get(kind, {})
        with self.writing(name) as file:
            # Encode in memory, because Pillow does not notice when a full disk truncates a file.
            picture.save(encoded := io.BytesIO(), kind, **options)
            file.write(encoded.getbuffer())

    def _add_to_record(self, name: str, digest: str) -> None:
        if (self.command, digest) not in (known := self._record.setdefault(name, set())):
            try:
                with (self.path / RECORD).open("ab") as file:
                    file.write(f"\n{json.dumps([name, self.command, digest])}".encode())
            except OSError as error:
                raise UserError(
                    f"{self.path / RECORD}: cannot write it: {error.strerror}"
                ) from error
            known.add((self.command, digest))


class JsonList(ExitStack):
    """Streams a JSON list to a file, one item per line. The first `extend` creates the file."""

    def __init__(self, folder: OutputFolder, name: str) -> None:
        super().__init__()
        self._folder, self._name, self.count = folder, name, 0
        self._file: BinaryIO | None = None

    def extend(self, items: Iterable[object]) -> None:
        if self._file is None:
            self._file = self.enter_context(self._folder.writing(self._name))
            self._file.write(b"[")
            self.callback(self._file.write, b"\n]\n")
        for item in items:
            self._file.write(f"{',' if self.count else ''}\n{json.dumps(item)}".encode())
            self.count += 1


def outputs_in(folder: Path) -> list[str]:
    """The files that any command wrote into this folder, and that have not changed since."""
    record = _read_record(folder)
    return [n for n in record if _digest(folder / n) in {digest for _, digest in record[n]}]


def _read_record(folder: Path) -> dict[str, set[tuple[str, str]]]:
    """For each name, the commands that have written it, with the digests of what they wrote."""
    record: dict[str, set[tuple[str, str]]] = {}
    if os.path.isfile(folder / RECORD):  # noqa: PTH113
        for line in read_bytes(folder / RECORD, _RECORD_MIB).splitlines():
            with suppress(TypeError, ValueError):  # A kill can leave half a line.
                name, command, digest = map(str, json.loads(line))
                record.setdefault(name, set()).add((command, digest))
    return record


def _digest(path: Path) -> str:
    """The file's checksum, or an empty string if it is not a readable file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return ""


_EMPTY = hashlib.sha256().hexdigest()[:32]
