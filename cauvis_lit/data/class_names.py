"""Compares class names. Their case is ignored, unless it is all that tells two classes apart."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from cauvis_lit.errors import UserError


def normalise(name: str) -> str:
    """One spelling for names that look the same. macOS writes é as two characters."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def fold(name: str) -> str:
    return normalise(name).casefold()


def case_sensitive(classes: Iterable[str]) -> frozenset[str]:
    """The folded names that several of these classes share, such as p for P and p."""
    counts = Counter(map(fold, set(map(normalise, classes))))
    return frozenset(name for name, count in counts.items() if count > 1)


def distinct_classes(names: Iterable[str], cased: Collection[str]) -> list[str]:
    """One spelling of each name, sorted with numbers first and in numeric order."""
    spellings = {
        normalise(name) if fold(name) in cased else fold(name): name
        for name in sorted(set(names), reverse=True)
    }
    return sorted(spellings.values(), key=lambda n: (n.zfill(20) if n.isdecimal() else fold(n), n))


def match_classes(
    names: Sequence[str], classes: Sequence[str], cased: Collection[str] | None = None
) -> list[int]:
    """Each name's index among the classes, or -1. Names in `cased` must match in case too."""
    strict = case_sensitive(classes).union(case_sensitive(names) if cased is None else cased)
    exact = {normalise(name): index for index, name in enumerate(classes)}
    loose = {fold(name): index for index, name in enumerate(classes) if fold(name) not in strict}
    return [exact.get(normalise(name), loose.get(fold(name), -1)) for name in names]


def require_a_class(where: object, names: Sequence[str], classes: Sequence[str]) -> None:
    """Refuses data that has only other classes, rather than reading it as empty images."""
    if names and {fold(name) for name in names}.isdisjoint(map(fold, classes)):
        advice = ". Add a classes.txt with each number's name on a line"
        advice = advice if all(map(str.isdigit, names)) else ""
        raise UserError(
            f"{where}: no box is of a class in data.classes ({', '.join(classes[:20])}); "
            f"the files name {', '.join(names[:20])}{advice}"
        )
