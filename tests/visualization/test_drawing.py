import numpy as np
import pytest

from cauvis_lit.visualization.drawing import class_colour, draw_detections


def drawn(name, box=(20, 60, 90, 110), shape=(120, 400), score=0.5):
    image = np.zeros((*shape, 3), np.uint8)
    picture = draw_detections(image, [{"label": name, "score": score, "box": list(box)}], [name])
    assert not image.any()
    return np.asarray(picture)


def test_a_box_is_outlined_with_its_label_above_it():
    rows, columns = np.nonzero(drawn("car").any(2))
    assert (columns.min(), rows.max()) == (20, 110)
    assert 40 < rows.min() < 50
    assert not drawn("car")[65:105, 25:85].any()
    assert (drawn("car") != drawn("car", score=0.9)).any()


@pytest.mark.parametrize("box", [(0, 0, 3, 3), (396, 0, 400, 3), (400, 120, 400, 120)])
def test_a_label_stays_whole_at_the_edge(box):
    middle = drawn("bicycle", (100, 60, 100, 60))[:58]
    assert drawn("bicycle", box).any(2).sum() >= 0.8 * middle.any(2).sum()


def test_labels_grow_with_the_image():
    small, large = (drawn("car", shape=(side, side))[:60].any((1, 2)).sum() for side in (200, 2000))
    assert 11 <= small < large / 2


def test_names_in_other_scripts_differ_and_one_without_a_font_is_a_number():
    assert (drawn("грузовик") != drawn("автобусы")).any()
    assert (drawn("\U000e0fff") == drawn("#0")).all()  # Unicode has no such letter.


def test_a_name_is_one_short_line():
    assert (drawn("traffic\nlight") == drawn("traffic light")).all()
    assert (drawn("n" * 5000) == drawn("n" * 40)).all()


def white_squares(corners, side, names):
    """Draws on white squares with a margin, and gives the fraction of each that is still white."""
    image, detections = np.zeros((200, 300, 3), np.uint8), []
    for (x, y), name in zip(corners, names, strict=True):
        image[y : y + side, x : x + side] = 255
        box = [x - 2, y - 2, x + side + 1, y + side + 1]
        detections.append({"label": name, "score": 0.5, "box": box})
    picture = np.asarray(draw_detections(image, detections, ["cell", "dust"]))
    white = (picture == 255).all(2)
    return picture, np.array([white[y : y + side, x : x + side].mean() for x, y in corners])


def test_in_a_crowd_the_boxes_stay_visible_and_each_class_is_named():
    corners = [(x, y) for x in range(4, 280, 20) for y in range(4, 180, 20)]
    names = ["cell"] * len(corners)
    names[60] = "dust"
    picture, visible = white_squares(corners, 12, names)
    assert (visible > 0.85).mean() > 0.95
    outline = 4 * 2 * 14
    assert (picture == class_colour(1)).all(2).sum() > 3 * outline


def test_a_label_moves_below_its_box_to_spare_the_one_above():
    picture, visible = white_squares([(100, 80), (100, 98)], 12, ["cell", "dust"])
    assert visible.tolist() == [1, 1]
    assert (picture[115:125, 120:140] == class_colour(1)).all(2).any()


def test_without_detections_the_image_is_unchanged():
    assert not white_squares([], 12, [])[0].any()
