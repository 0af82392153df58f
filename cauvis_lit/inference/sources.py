"""Finding the images and videos to predict on, and naming their drawn copies."""

from collections.abc import Container
from pathlib import Path

from cauvis_lit.data.images import IMAGE_SUFFIXES
from cauvis_lit.data.video import VIDEO_SUFFIXES
from cauvis_lit.errors import UserError
from cauvis_lit.utils.files import walk_files

_WRITABLE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".mp4", ".png", ".tif", ".tiff", ".webp"}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(source: Path, output: Path) -> tuple[dict[str, Path], list[str]]:
    """Each file by its path relative to `source`, and warnings about what was skipped."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder")
    if not source.is_dir():
        return {source.name: source}, []
    files, skipped = {}, dict[str, list[Path]]()
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    for path in walk_files(source, skipped=output):
        if path.suffix.lower() in suffixes:
            files[path.relative_to(source).as_posix()] = path
        else:
            skipped.setdefault(path.suffix.lower(), []).append(path)
    if not files:
        raise UserError(f"{source}: holds no images or videos ({', '.join(sorted(suffixes))})")
    warnings = [
        f"Skipped {len(paths):,} file(s) of an unsupported type, such as {paths[0]}"
        for paths in skipped.values()
    ]
    if output.is_dir() and source.resolve() in output.resolve().parents:
        warnings.append(f"Skipped {output}, which is the output folder.")
    return files, warnings


def drawn_name(name: str, all_names: Container[str]) -> str:
    """A format that we cannot write gets a second suffix, repeated until the name is unique."""
    if Path(name).suffix.lower() in _WRITABLE_SUFFIXES:
        return name
    suffix = ".mp4" if is_video(Path(name)) else ".png"
    while name in all_names:
        name += suffix
    return name
