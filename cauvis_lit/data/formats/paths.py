"""Paths within an export. They are strings, because 100,000 `Path` objects take seconds to make."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

from cauvis_lit.data.class_names import fold
from cauvis_lit.data.images import IMAGE_SUFFIXES

MAX_DEPTH = 32
_KINDS = "images?|imgs?|jpegimages|labels?|annotations?|annots|xmls?"
_ROLES = (
    "(?P<trainval>train_?val)|(?P<train>train(ing)?)|(?P<val>val(id(ation)?)?)|(?P<test>test(ing)?)"
)
_ROLE_WORD = re.compile(f"(?<![a-z])(?:{_ROLES})(?:set)?(?![a-z])")
_ROLE_FOLDER = re.compile(rf"(?:(?:obj|{_KINDS})[-_ ])?(?:{_ROLES})[-_ ]?(?:\d*|data|set|{_KINDS})")


def parent(file: str) -> str:
    """The folder with its last slash, or an empty string for the root."""
    return file[: file.rfind("/") + 1]


def basename(file: str) -> str:
    return file.rpartition("/")[2]


def stem(file: str) -> str:
    """The whole path without its suffix."""
    return file.rpartition(".")[0]


def without_image_suffix(name: str) -> str:
    return stem(name) if name[name.rfind(".") :].lower() in IMAGE_SUFFIXES else name


def ancestors(file: str) -> list[str]:
    """For a/b/c: a/b/, a/ and the root."""
    return list(accumulate((f"{name}/" for name in file.split("/")[:-1]), initial=""))[::-1]


def endings(path: str) -> list[str]:
    """For a/b/c: a/b/c, b/c and c."""
    names = path.split("/")[-MAX_DEPTH:]
    return ["/".join(names[start:]) for start in range(len(names))]


def key_of(file: str) -> str:
    """A path without case or folders such as `images` and `labels`, which pairs the two."""
    folder = parent(file)
    return _folder_key(folder) + fold(file[len(folder) :])


@lru_cache(maxsize=1024)
def role_of(name: str) -> str | None:
    """`train`, `val`, `test` or `trainval`, by the last such word in a split's name."""
    words = list(_ROLE_WORD.finditer(name.lower()))
    return words[-1].lastgroup if words else None


@lru_cache(maxsize=1024)
def split_folder(folder: str) -> str:
    """The path up to its last folder that is named like a split, or an empty string."""
    names = folder.split("/")
    while names and not _ROLE_FOLDER.fullmatch(names[-1].lower()):
        names.pop()
    return "/".join(names)


def folder_role(file: str) -> str | None:
    return role_of(split_folder(parent(file)))


def group_by_folder(files: Iterable[str]) -> dict[str, list[str]]:
    """The files of each split. If no folder is named like a split, they are all one split."""
    groups = defaultdict[str, list[str]](list)
    for file in files:
        folder = parent(file)
        groups[_folder_key(f"{split_folder(folder) or folder}/").strip("/")].append(file)
    if groups and not any(map(split_folder, groups)):
        return {"": sorted(file for group in groups.values() for file in group)}
    return groups


@lru_cache(maxsize=1024)
def _folder_key(folder: str) -> str:
    names = fold(folder).split("/")
    return "".join(f"{name}/" for name in names if not re.fullmatch(rf"|\.|{_KINDS}", name))
