import numpy as np
import pytest

from cauvis_lit.visualization.drawing import draw_detections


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
