from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cauvis_lit.evaluation.analysis import THRESHOLDS, analyse_domain
from cauvis_lit.evaluation.voc import average_precision
from cauvis_lit.structures import BACKGROUND
from tests.helpers import as_boxes
from tests.published.inputs import detection_case

A, B, C, D = ((x, 0, x + 50, 50) for x in (0, 100, 200, 300))
seeds = st.integers(0, 10_000)


def analyse(truth, detections, threshold=None):
    truth, detections = as_boxes(truth, detections)
    return analyse_domain(detections, truth, 3, threshold)


def test_a_curve_and_a_threshold_worked_by_hand():
    # TP, FP, TP, FP, FP, with 4 boxes: F1 is 2/5, 2/6, 4/7, 4/8 and 4/9.
    truth = [(0, 0, *A, 0), (0, 0, *B, 0), (1, 0, *A, 0), (1, 0, *B, 0)]
    detections = [
        (0, 0, *A, 0.9),
        (0, 0, *C, 0.8),
        (0, 0, *B, 0.625),
        (0, 0, *A, 0.5),
        (1, 0, *D, 0.1),
    ]
    analysis = analyse(truth, detections)
    assert analysis.curves[0].tolist() == [1] * 26 + [2 / 3] * 25 + [0] * 50
    assert analysis.threshold == 0.563  # The middle of 0.501 to 0.625.
    rates = analysis.rates
    assert (rates.precision[563], rates.recall[563], rates.f1[563]) == (2 / 3, 1 / 2, 4 / 7)
    assert (rates.f1[0], rates.f1[1000]) == (4 / 9, 0)
    assert np.isnan(rates.precision[1000])


def test_a_confusion_matrix_worked_by_hand():
    truth = [(0, 0, *A, 0), (0, 1, *B, 0), (0, 2, *C, 0), (1, 0, *A, 1), (1, 1, *B, 1)]
    detections = [
        (0, 1, *A, 0.9),  # A false positive, since a weaker detection has this box's class.
        (0, 0, *A, 0.6),
        (0, 0, *B, 0.7),  # A false positive, since a stronger one has misclassified this box.
        (0, 2, *B, 0.8),
        (0, 2, *C, 0.4),  # Under the threshold.
        (1, 0, *A, 0.9),  # On a difficult box.
    ]
    assert analyse(truth, detections, 0.5).confusion == {
        (0, 0): 1,
        (1, 2): 1,
        (2, BACKGROUND): 1,
        (BACKGROUND, 0): 1,
        (BACKGROUND, 1): 1,
    }


def test_a_duplicate_is_a_false_positive_even_if_it_overlaps_a_missed_box_of_its_class():
    truth = [(0, 0, *A, 0), (0, 0, 5, 0, 55, 50, 0)]
    confusion = analyse(truth, [(0, 0, *A, 0.9), (0, 0, *A, 0.8)], 0.5).confusion
    assert confusion == {(0, 0): 1, (0, BACKGROUND): 1, (BACKGROUND, 0): 1}


@pytest.mark.parametrize(("score", "kept"), [(0.5, 1), (0.7, 0), (0.3, 1)])
def test_a_score_at_the_threshold_is_kept_as_predict_keeps_it(score, kept):
    assert (float(np.float32(score)) >= score) == kept
    analysis = analyse([(0, 0, *A, 0)], [(0, 0, *A, score)], score)
    assert analysis.confusion[0, 0] == analysis.rates.true_positives[round(1000 * score)] == kept


def test_the_worst_images_have_the_most_errors_and_a_perfect_one_is_not_among_them():
    truth = [(3, 0, *A, 0), (5, 0, *A, 0), (5, 0, *B, 0), (9, 0, *A, 0)]
    detections = [
        (3, 0, *A, 0.9),
        (7, 0, *A, 0.9),
        (7, 1, *B, 0.9),
        (7, 1, *C, 0.9),
        (9, 1, *A, 0.9),
    ]
    worst = analyse(truth, detections, 0.5).worst
    assert [item.images.tolist() for item in worst] == [[7, 7, 7], [5, 5], [9]]
    assert worst[1].boxes.tolist() == [list(A), list(B)]


def test_without_a_true_positive_there_is_no_best_threshold():
    for truth, detections in ([], []), ([(0, 0, *A, 0)], []), ([], [(0, 0, *A, 0.9)]):
        analysis = analyse(truth, detections)
        assert (analysis.rates.best_threshold, analysis.threshold) == (None, 0.3)
        assert analysis.confusion.total() == len(truth) + len(detections)


@given(seeds, st.integers(0, 1000))
def test_the_matrix_holds_each_box_and_each_detection_once(seed, at):
    truth, detections = as_boxes(*detection_case(seed))
    analysis = analyse_domain(detections, truth, 3, THRESHOLDS[at])
    cells = list(analysis.confusion.elements())
    rows = Counter(true for true, _ in cells if true != BACKGROUND)
    assert rows == Counter(truth.labels[~truth.difficult].tolist())
    assert sum(true == label for true, label in cells) == analysis.rates.true_positives[at]
    false_positives = sum(label not in (true, BACKGROUND) for true, label in cells)
    assert false_positives == analysis.rates.false_positives[at]


@given(seeds)
def test_the_threshold_gives_what_its_detections_give_alone_and_no_other_is_better(seed):
    truth, detections = as_boxes(*detection_case(seed))
    analysis = analyse_domain(detections, truth, 3)

    def alone(threshold):
        kept = detections.take(detections.scores.astype(float) >= threshold)
        return analyse_domain(kept, truth, 3, 0.0)

    best = alone(analysis.threshold)
    assert best.confusion == analysis.confusion
    assert all(alone(other).rates.f1[0] <= best.rates.f1[0] for other in THRESHOLDS[::125])


@given(seeds)
def test_a_curve_never_rises_and_its_eleven_points_give_ap50(seed):
    truth, detections = as_boxes(*detection_case(seed))
    for label, curve in analyse_domain(detections, truth, 3).curves.items():
        true = truth.take(truth.labels == label)
        expected = average_precision(detections.take(detections.labels == label), true)
        assert (np.diff(curve) <= 0).all()
        if np.count_nonzero(~true.difficult) % 5:  # Else the protocol's rounding of 0.6 may show.
            assert curve[::10].mean() == pytest.approx(expected)
