"""The same few labels, written as each tool exports them."""

import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from cauvis_lit.data import AnyFormat, DetectionData
from cauvis_lit.data.checks.splits import remarks
from tests.helpers import annotation

W, H = 64, 48
NAMES = ["dog", "cat", "unused"]
TRAIN = {
    "b": [("cat", 8, 6, 30.5, 24), ("dog", 33, 10, 60, 40)],
    "a 1.x": [("dog", 1, 2, 20, 30)],
    "c": [],
    "d": [("cat", 5, 5, 45, 45)],
}
VAL = {"e": [("dog", 10, 11, 40, 42)], "f": [("cat", 0, 0, 64, 48), ("cat", 3, 4, 15, 16)]}
BOTH = TRAIN | VAL


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def picture(path, size=(W, H), orientation=1):
    """Its pixels follow from its name."""
    random = np.random.default_rng(zlib.crc32(Path(path).stem.encode()))
    exif = Image.Exif()
    exif[0x0112] = orientation
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(
        path, exif=exif
    )


def voc(images, folder, labels, listing=None, size=(W, H)):
    for name, boxes in labels.items():
        picture(f"{images}/{name}.jpg")
        head = "<annotation><size><width>{}</width><height>{}</height></size>".format(*size)
        put(f"{folder}/{name}.xml", annotation(*boxes).replace("<annotation>", head))
    if listing:
        put(listing, "\n".join(labels))


def coco(images, file, labels, prefix="", size=(W, H), names=NAMES):
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": 7 * n, "name": name} for n, name in enumerate(names)]
    for number, (name, boxes) in enumerate(labels.items()):
        picture(f"{images}/{name}.jpg")
        image = {"id": 3 * number, "file_name": f"{prefix}{name}.jpg"}
        content["images"].append(image | {"width": size[0], "height": size[1]})
        for kind, a, b, c, d in boxes:
            ids = {"image_id": 3 * number, "category_id": 7 * names.index(kind)}
            content["annotations"].append(ids | {"bbox": [a, b, c - a, d - b], "iscrowd": 0})
    put(file, json.dumps(content))


def yolo(images, folder, labels, listing=None, prefix="", names=NAMES):
    for name, boxes in labels.items():
        picture(f"{images}/{name}.jpg")
        lines = (
            f"{names.index(kind)} {(a + c) / 2 / W:.6f} {(b + d) / 2 / H:.6f} "
            f"{(c - a) / W:.6f} {(d - b) / H:.6f}\n"
            for kind, a, b, c, d in boxes
        )
        put(f"{folder}/{name}.txt", "".join(lines))
    if listing:
        put(listing, "".join(f"{prefix}{name}.jpg\n" for name in labels))


def export(kind, root, names=NAMES, size=(W, H), **splits):
    """A folder for each split, as from Roboflow."""
    for split, labels in (splits or {"train": TRAIN, "valid": VAL}).items():
        folder = f"{root}/{split}"
        if kind == "voc":
            voc(folder, folder, labels, size=size)
        elif kind == "coco":
            coco(folder, f"{folder}/_annotations.coco.json", labels, size=size, names=names)
        else:
            yolo(f"{folder}/images", f"{folder}/labels", labels, names=names)
            places = "train: ../train/images\nval: ../valid/images\n"
            put(f"{root}/data.yaml", f"{places}nc: {len(names)}\nnames: [{', '.join(names)}]\n")
    return root


def load(root="d", classes=None, domains=None, **options):
    return DetectionData(root, AnyFormat(**options), classes, domains=domains)


def contents(data, split):
    """In the form of `TRAIN`."""
    found = {}
    for index in range(len(split)):
        truth = split.boxes_of(index)
        rows = zip(truth.labels, truth.boxes.tolist(), strict=True)
        found[split.path(index).stem] = [(data.classes[label], *box) for label, box in rows]
    return found


def read(root="d", **options):
    data = load(root, **options)
    splits = {"train": data.training_split} | data.domains
    return {name: contents(data, split) for name, split in splits.items()}


def said(**options):
    return "\n".join(remarks(load(**options), training=True))
