"""Reads the text, numbers and shapes that all label formats are made of."""

import json
import math
import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cauvis_lit.errors import UserError
from cauvis_lit.utils.files import read_bytes

POLYGONS = "polygons and other outlines, read as the boxes around them"
TURNED = "turned boxes, read as the upright boxes around them"
NO_BOXES = "points, lines and other shapes that give no box, left out"
LIST_MIB, ANNOTATION_MIB, _JSON_MIB = 256, 16, 1024

_DECIMAL_COMMA = re.compile(r"(?!-?[1-9]\d{0,2},\d{3}$)-?\d+,\d+")  # But 1,234 may be a thousand.


def read_text(path: Path | str, limit_mib: int) -> str:
    try:
        return read_bytes(path, limit_mib).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def read_lines(path: Path | str) -> list[str]:
    """Those that are not blank, without the spaces around them."""
    return list(filter(None, map(str.strip, read_text(path, LIST_MIB).splitlines())))


def read_opening(path: str, size: int) -> bytes:
    """The first bytes, to tell a file's kind by. Without zeros, UTF-16 looks like ASCII."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read(size).replace(b"\0", b"")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path, _JSON_MIB))
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except ValueError as error:
        raise UserError(f"{path}: broken JSON: {error}") from error
    except RecursionError as error:
        raise UserError(f"{path}: nested deeper than the limit of about 1,000 levels") from error


def read_xml(path: str, limit_mib: int) -> ET.Element:
    try:
        return ET.fromstring(read_bytes(path, limit_mib).lstrip())
    except (ET.ParseError, LookupError, ValueError) as error:  # The last two: its encoding.
        raise UserError(f"{path}: broken XML: {error}") from error


def objects_in(path: str, content: Any, key: str) -> list[dict[str, Any]]:
    """The list under a key of a JSON file."""
    items = content.get(key) or [] if isinstance(content, dict) else None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise UserError(f'{path}: "{key}" is not a list of objects')
    return items


def to_flag(value: Any, mended: Counter[str]) -> bool:
    """Whether a flag such as `difficult` is set. Tools write all kinds of words into it."""
    word = str(value or 0).strip().lower()
    if word in ("true", "yes", "y") or (number := to_number(word or 0)) > 0:
        return True
    if math.isnan(number) and word not in ("false", "no", "n", "none", "null"):
        mended["difficult or crowd flags that say neither yes nor no, read as no"] += 1
    return False


def to_number(value: Any) -> float:
    """NaN for all that is no plausible coordinate."""
    try:
        number = float(value)
    except (OverflowError, TypeError, ValueError):
        has_comma = isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value.strip())
        number = float(value.replace(",", ".")) if has_comma else math.nan
    return number if abs(number) < 1e7 else math.nan


def to_numbers(values: Sequence[Any]) -> list[float]:
    numbers = list(map(to_number, values))
    if math.isnan(sum(numbers)):
        bad = next(value for value in values if math.isnan(to_number(value)))
        raise ValueError(f"{bad!r:.40} is not a coordinate")
    return numbers


def around(points: Sequence[float]) -> list[float]:
    """The box around a polygon's x, y, x, y and so on."""
    if len(points) < 4 or len(points) % 2:
        raise ValueError(f"a polygon of {len(points)} coordinates")
    xs, ys = points[::2], points[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def around_turned(corners: Sequence[float], degrees: float) -> list[float]:
    """CVAT writes a turned box as it was before, with the angle beside it."""
    left, top, right, bottom = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height, x, y = right - left, bottom - top, (left + right) / 2, (top + bottom) / 2
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return [x - across, y - down, x + across, y + down]
