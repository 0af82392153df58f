import pytest

from cauvis_lit.errors import UserError
from tests.data.exports import TRAIN, VAL, coco, edit, picture, put, read, said

BOX = '<box label="dog" xtl="10" ytl="11" xbr="40" ybr="42"/>'


def write(file="d/annotations.xml", **subsets):
    images = ""
    for subset, labels in subsets.items():
        for name, boxes in labels.items():
            picture(f"d/images/{subset}/{name}.jpg")
            box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
            images += f'<image name="{name}.jpg" subset="{subset}" width="64" height="48">'
            images += "".join(box.format(*values) for values in boxes) + "</image>"
    put(file, f"<annotations>\n<version>1.1</version><meta/>{images}</annotations>")


def test_a_projects_subsets_are_splits_and_may_share_names():
    write(Train=TRAIN, Validation={"b": VAL["e"]})
    assert read() == {"train": TRAIN, "val": {"b": VAL["e"]}}


def test_a_file_for_each_task():
    for name, labels in (("train", TRAIN), ("val", VAL)):
        write(f"d/{name}.xml", **{name: labels})
        edit(f"d/{name}.xml", f'subset="{name}"', "")
    assert read() == {"train": TRAIN, "val": VAL}


def test_converted_labels_are_read_unless_the_originals_are_asked_for():
    write(train=TRAIN, val=VAL)
    for name, labels in (("train", TRAIN), ("val", {"e": []})):
        coco(f"d/images/{name}", f"d/{name}.json", labels)
    assert (read()["val"], read(format="cvat")["val"]) == ({"e": []}, VAL)


@pytest.mark.parametrize(
    "shapes",
    [
        '<box label="dog" xtl="9.5" ytl="11.5" xbr="40.5" ybr="41.5" rotation="90.00"/>',
        '<ellipse label="dog" cx="25" cy="26.5" rx="15.5" ry="15" rotation="270"/>',
        '<mask label="dog" rle="0, 930" left="10" top="11" width="30" height="31"/>',
        '<polygon label="dog" points="10,11;12,11;12,20" group_id="1"/>'
        '<polygon label="dog" points="30,30;40,30;40,42" group_id="1"/>',
        '<polygon label="dog" points="12,12;13,13;12,20" group_id="1"/>'
        + BOX.replace("/>", ' group_id="1"/>'),
        f'{BOX}<tag label="day"/><points label="nose" points="3,4"/>',
    ],
    ids=range(6),
)
def test_each_shape_gives_the_box_around_it(shapes):
    write(train=TRAIN, val=VAL)
    edit("d/annotations.xml", BOX, shapes)
    assert read()["val"] == VAL
    assert ("give no box, left out: 1" in said()) == ("<points" in shapes)


def test_the_tracks_of_a_video():
    for number in range(3):
        picture(f"d/images/frame_{number:06}.PNG")
    box = '<box frame="{}" outside="{}" xtl="10" ytl="11" xbr="40" ybr="42"/>'
    track = f'<track id="0" label="dog">{box.format(0, 0)}{box.format(1, 1)}</track>'
    put("d/annotations.xml", f"<annotations><meta/>{track}</annotations>")
    train, val = read().values()
    assert train | val == {"frame_000000": VAL["e"], "frame_000001": [], "frame_000002": []}
    edit("d/annotations.xml", 'id="0"', 'id="0" task_id="3"')
    with pytest.raises(UserError, match="CVAT for images"):
        read()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('xbr="40"', "", "a <box> of e.jpg has no 'xbr'"),
        ('xbr="40"', 'xbr="x"', "a <box> of e.jpg: 'x' is not a coordinate"),
        ("e.jpg", "z.jpg", "there is no image 'z.jpg'"),
        ("</annotations>", "", "broken XML"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(old, new, cause):
    write(train=TRAIN, val=VAL)
    edit("d/annotations.xml", old, new)
    with pytest.raises(UserError, match=f"annotations.xml: {cause}"):
        read()
