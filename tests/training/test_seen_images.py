import hashlib
import shutil
from pathlib import Path

import pytest
from PIL import Image

from cauvis_lit.data.checks.splits import SHARED, remarks
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import settings_of
from cauvis_lit.training.seen_images import avoid_seen_images, keep_split, record_images, trained_on
from cauvis_lit.training.settings import Settings
from tests.data.exports import contents, export, load
from tests.helpers import TINY, read_json

ANY = ["--data.reader=AnyFormat", "--data.classes=null"]


def images(letter, count):
    return {f"{letter}{n}": [("cat", n, 2, 40, 30)] for n in range(count)}


OLD, HELD, NEW = images("m", 20), images("v", 4), images("n", 10)
# A checkpoint's record of OLD as one split, with two sampled images, and what it held out.
RECORD = (
    "3 3bdd62fad9f1 0976091968f6 11b5174e7d69 1d3777dd29a7 1f7b3783ffb8 3157ebb7cbc5 "
    "32553f217cde 3c6e3ce12aed 507f29b25f86 | 16 3085:dc29f1e6 ceb8501de6ff "
    "3085:87286a39 80e0a9968e2d"
)
RECORD_VAL = {"m13", "m14", "m6", "m9"}


def fixed_bytes(root):
    """The record holds checksums, so the files must not depend on a JPEG encoder."""
    for path in Path(root).rglob("*.jpg"):
        path.write_bytes(b"P5 64 48 255 " + hashlib.shake_128(path.name.encode()).digest(64 * 48))
    return root


def checkpoint(root, start_from=None, record=None):
    """As `fit` writes it, but without weights. With a record, it has no hashes."""
    settings = Settings(
        [str(TINY)], [*ANY, f"--data.root={root}", f"--start_from={start_from or 'null'}"]
    )
    values = {key: settings.as_dict()[key] for key in ("model", "data")}
    values["data"]["reader"]["init_args"]["divided"] = record
    hashes = None if record else record_images(settings.data())
    Checkpoint(Path(f"{root}.ckpt"), values, {}, None, training={}, images=hashes).write()
    return f"{root}.ckpt"


def val_of(root, start_from=None, last="none", **options):
    data = load(root, **options)
    if Path(last).exists():
        keep_split(Checkpoint.read(Path(last)), data)
    elif start_from:
        avoid_seen_images(Checkpoint.read(Path(start_from)), data)
    return set(contents(data, data.domains["val"])), "\n".join(
        remarks(data, True, data.seen_before)
    )


def validate(path, root):
    stored = Checkpoint.read(Path(path))
    data = settings_of(stored, overrides=[f"--data.root={root}"]).data()
    lines = remarks(data, False, trained_on(stored, data))
    return set(contents(data, data.domains["val"])), "\n".join(lines)


def test_val_holds_nothing_that_the_first_weights_were_trained_on():
    start = checkpoint(export("yolo", "a", train=OLD, valid=HELD))
    shutil.rmtree("a")
    export("voc", "b", all=OLD | HELD)
    for path in Path("b/all").glob("*.jpg"):
        Image.open(path).save(path, quality=60)
    val, said = val_of("b", start)
    assert (val, SHARED in said) == (set(HELD), False)


def test_most_new_images_are_trained_on_and_every_earlier_run_counts():
    first = checkpoint(export("voc", "a", train=OLD, valid=HELD))
    second = checkpoint(export("voc", "b", all=images("x", 5)), first)
    val, _ = val_of(export("voc", "c", all=OLD | NEW), second)
    assert (len(val), val <= NEW.keys()) == (2, True)


def test_the_same_data_keeps_its_val_under_any_seed():
    start = checkpoint(export("coco", "a", all=OLD))
    assert val_of("a", start, seed=7)[0] == val_of("a")[0] != val_of("a", seed=7)[0]


@pytest.mark.parametrize("splits", [{"all": OLD}, {"train": NEW, "valid": images("m", 4)}])
def test_an_overlap_that_cannot_be_avoided_is_reported(splits):
    start = checkpoint(export("voc", "a", train=OLD, valid=HELD))
    assert f"{SHARED}: 4 " in val_of(export("voc", "b", **splits), start)[1]


def test_validate_never_scores_the_training_part_of_a_split_that_has_grown():
    path = checkpoint(export("coco", "a", all=OLD))
    assert validate(path, export("voc", "b", all=OLD | NEW))[0] == val_of("a")[0] | NEW.keys()


def test_a_checkpoint_without_hashes_keeps_its_split_after_a_move():
    path = checkpoint(fixed_bytes(export("voc", "a", all=OLD)), record=RECORD)
    Path("a").rename("b")
    for val, said in (validate(path, "b"), val_of("b", last=path), val_of("b", path)):
        assert (val, "training images" in said) == (RECORD_VAL, False)


def test_a_checkpoint_without_hashes_says_what_it_cannot_know():
    path = checkpoint(fixed_bytes(export("voc", "a", all=OLD)), record=RECORD)
    other = fixed_bytes(export("voc", "b", train=NEW, valid=OLD))
    assert f"{SHARED}: 16 " in validate(path, other)[1]
    shutil.rmtree("a")
    said = validate(path, other)[1]
    assert f"{SHARED}: 2 " in said
    assert "does not record all its training images" in said


def test_damaged_hashes_are_refused():
    stored = Checkpoint.read(Path(checkpoint(export("voc", "a"))))
    stored.images["trained"] = stored.images["trained"][:, :5]
    with pytest.raises(UserError, match=r"a\.ckpt: a damaged checkpoint"):
        trained_on(stored, load("a"))


def test_a_run_keeps_its_split_when_its_first_weights_are_gone(cli):
    argv = "fit", "-c", TINY, *ANY, "--trainer.max_epochs=1", "--trainer.limit_train_batches=1"
    cli(*argv, "--data.root", export("voc", "a", train=OLD, valid=images("v", 2)))
    Path("checkpoints/tiny").rename("first")
    argv += "--data.root", export("voc", "b", all=OLD | images("v", 2))
    argv += ("--start_from=first/best.ckpt",)
    assert SHARED not in cli(*argv).err
    assert read_json(Path("checkpoints/tiny/metrics.json"))["domains"]["val"]["images"] == 2
    shutil.rmtree("first")
    assert "is finished" in cli(*argv).out
