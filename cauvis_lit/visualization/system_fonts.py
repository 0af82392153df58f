"""Finding a font that has a text's characters."""

from collections.abc import Iterator

from matplotlib import font_manager


def fonts_for(text: str, preferred: str) -> Iterator[str]:
    """The fonts that can show the text: first the preferred one, and then the system's."""
    if _has_glyphs(preferred, text):
        yield preferred
    yield from (path for path in sorted(font_manager.findSystemFonts()) if _has_glyphs(path, text))


def _has_glyphs(path: str, text: str) -> bool:
    try:
        font = font_manager.get_font(path)
    except (OSError, RuntimeError):
        return False
    is_fallback = "LastResort" in font.postscript_name  # It claims to have every character.
    return font.scalable and not is_fallback and all(map(font.get_char_index, map(ord, text)))
