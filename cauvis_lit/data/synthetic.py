"""A small drawn data set: shapes on a road by clear day, and the same in fog."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

CLASSES = ("disc", "square", "triangle")
_WIDTH, _HEIGHT = 256, 192

_Shape = tuple[str, tuple[int, int, int, int]]


def write_shapes(root: Path, training: int = 480, held_out: int = 40) -> None:
    """Writes the VOC folders `clear`, with train.txt and test.txt, and `foggy`, with test.txt."""
    splits = ("clear", "train", training), ("clear", "test", held_out), ("foggy", "test", held_out)
    for number, (domain, split, count) in enumerate(splits):
        folder, names = root / domain, [f"{domain}_{split}_{index:03}" for index in range(count)]
        for part in ("JPEGImages", "Annotations", "ImageSets/Main"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        for index, name in enumerate(names):
            random = np.random.default_rng([number, index])
            image, shapes = draw_scene(random)
            image = _fog(image, random) if domain == "foggy" else image
            image.save(folder / "JPEGImages" / f"{name}.jpg", quality=90)
            (folder / "Annotations" / f"{name}.xml").write_text(_annotation(shapes))
        (folder / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(names) + "\n")


def draw_scene(random: np.random.Generator) -> tuple[Image.Image, list[_Shape]]:
    image = Image.new("RGB", (_WIDTH, _HEIGHT), (150, 190, 235))
    draw, horizon = ImageDraw.Draw(image), int(random.integers(50, 90))
    middle = int(random.integers(80, 176))
    draw.rectangle((0, horizon, _WIDTH, _HEIGHT), (110, 140, 95))
    road = [(middle - 8, horizon), (middle + 8, horizon), (_WIDTH + 60, _HEIGHT), (-60, _HEIGHT)]
    draw.polygon(road, (105, 105, 110))
    shapes = []
    # Each shape has a cell of its own in a 3 × 2 grid, so that none hides another.
    cell_width, cell_height = _WIDTH // 3, _HEIGHT // 2
    for cell in random.choice(6, random.integers(1, 5), replace=False).tolist():
        side = int(random.integers(36, 76))
        left = cell % 3 * cell_width + int(random.integers(cell_width - side))
        top = cell // 3 * cell_height + int(random.integers(cell_height - side))
        box = left, top, left + side, top + side
        kind = CLASSES[random.integers(len(CLASSES))]
        colour = tuple(random.permutation([230, 30, int(random.integers(30, 230))]).tolist())
        if kind == "triangle":
            draw.polygon([(left + side // 2, top), box[2:], (left, top + side)], colour, "black")
        else:
            (draw.ellipse if kind == "disc" else draw.rectangle)(box, colour, "black")
        shapes.append((kind, box))
    return image, shapes


def _fog(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Adds fog that thickens towards the horizon, blur and sensor noise."""
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(1.5)), np.float32)
    density = np.linspace(0.75, 0.5, _HEIGHT)[:, None, None]
    foggy = (1 - density) * pixels + density * 205 + random.normal(0, 5, pixels.shape)
    return Image.fromarray(foggy.clip(0, 255).astype(np.uint8))


def _annotation(shapes: list[_Shape]) -> str:
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    item = f"<object><name>{{}}</name><bndbox>{corners}</bndbox></object>"
    return f"<annotation>{''.join(item.format(name, *box) for name, box in shapes)}</annotation>"
