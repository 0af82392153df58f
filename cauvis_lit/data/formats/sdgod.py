"""The Single-DGOD benchmark, in each spelling of its folders."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cauvis_lit.data.formats.voc import read_voc
from cauvis_lit.data.split import Reader, Split
from cauvis_lit.errors import UserError

# Copies differ in case, in - and _, and in how many of these folders they nest.
_FOLDERS = {
    "day_clear": ("Daytime_Sunny", "daytime_clear"),
    "day_foggy": ("Daytime-Foggy",),
    "dusk_rainy": ("Dusk-rainy",),
    "night_rainy": ("Night_rainy",),
    "night_clear": ("Night-Sunny", "night_clear"),
}
_SOURCE = "day_clear"


class SingleDGOD(Reader):
    """Reads as the authors do: each coordinate is truncated, then lowered by 1.

    Args:
        unseen: The domains to score besides `day_clear`.
    """

    advice = (
        "Download Single-DGOD by the link at https://github.com/AmingWu/Single-DGOD and unpack "
        "its five domains there, or name its folder with --data.root DIR."
    )

    def __init__(
        self, unseen: Sequence[str] = ("day_foggy", "dusk_rainy", "night_rainy", "night_clear")
    ) -> None:
        if unknown := set(unseen) - set(_FOLDERS):
            raise UserError(
                f"data.reader.unseen: {min(unknown)} is not one of {', '.join(_FOLDERS)}"
            )
        self.unseen = unseen

    def domain_names(self) -> list[str]:
        return list(dict.fromkeys([_SOURCE, *self.unseen]))

    def read_training(self, root: Path, classes: Sequence[str]) -> Split:
        return _read(root, _SOURCE, "train", classes)

    def read_domain(self, root: Path, classes: Sequence[str], name: str) -> Split:
        # Some unseen domains have a test.txt too, but the benchmark scores their train.txt.
        return _read(root, name, "test" if name == _SOURCE else "train", classes)


def _read(root: Path, domain: str, listing: str, classes: Sequence[str]) -> Split:
    names = {_plain(name) for name in _FOLDERS[domain]}
    found = list({path.resolve(): path for path in _voc_folders(root, names, depth=0)}.values())
    if not found:
        raise UserError(
            f"{root}: the domain {domain} is missing: no folder named "
            f"{' or '.join(_FOLDERS[domain])} holds Annotations. "
            "Data other than Single-DGOD is read with --data.reader AnyFormat."
        )
    if len(found) > 1:
        raise UserError(f"{root}: the domain {domain} could be {found[0]} or {found[1]}")
    split = read_voc(found[0] / "ImageSets" / "Main" / f"{listing}.txt", classes)
    split.truth.boxes[:] = np.trunc(split.truth.boxes) - 1
    return split


def _voc_folders(parent: Path, names: set[str], depth: int) -> Iterator[Path]:
    for folder in sorted(parent.iterdir()):
        if (_plain(folder.name) in names or (depth and _plain(folder.name) == "voc2007")) and (
            folder.is_dir()
        ):
            if (folder / "Annotations").is_dir():
                yield folder
            elif depth < 3:
                yield from _voc_folders(folder, names, depth + 1)


def _plain(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())
