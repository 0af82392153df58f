"""Decides from the class names whether training images may be mirrored.

Swapping left and right labels is not always correct: a mirrored left ventricle is not a right one.
So mirroring is turned off when in doubt, which only costs some variety.
"""

import re
from collections.abc import Sequence

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+|\d+|\S")
# A side counts within a word too, as in "turnleft", but not in "cleft" or "bright".
_SIDE = re.compile(
    r"(?<!^c)left(?!over)|(?<!^[bfw])(?<!^up)(?<!copy)right|clockwise|^c?cw$|starboard"
    r"|^links|recht(s|e[rsn]?$)|^linke[rsn]?$|gauche|droite?$|izquierd|derech|esquerd|direit"
    r"|sinistr|^destr[ao]$|^(на|в)?(лев|прав)(о|ый|ая|ое)$|[左右←→↖↗↘↙↩↪↰↱↺↻⬅➡]|[좌우]회전"
)
# These words name a side only if both of a pair occur in the class names.
_PAIRS = (
    "l r, lh rh, lt rt, fl fr, lf rf, east west, eastbound westbound, northeast northwest, "
    "southeast southwest, ne nw, se sw, b d, p q, < >, slash backslash"
)


def sided_classes(classes: Sequence[str]) -> list[str]:
    """The classes whose names suggest that mirroring would change their meaning."""
    words = {name: {word.lower() for word in _WORD.findall(name)} for name in classes}
    every = set[str]().union(*words.values())
    sides = {word for word in every if _SIDE.search(word)}
    sides.update(*(pair for pair in map(str.split, _PAIRS.split(",")) if every.issuperset(pair)))
    return [name for name in classes if words[name] & sides]


def choose_flip_probability(given: float | None, classes: Sequence[str]) -> float:
    if given is not None:
        return given
    return 0.0 if sided_classes(classes) else 0.5


def mirroring_remark(given: float | None, classes: Sequence[str]) -> str | None:
    if given == 0 or not (sided := sided_classes(classes)):
        return None
    cause = f"Mirroring would change the meaning of {', '.join(sided[:4])}"
    if given is None:
        return f"{cause}, so no image is mirrored. --data.flip_probability 0.5 mirrors anyway."
    return f"{cause}, but data.flip_probability is {given}. Set it to 0 if the side matters."
