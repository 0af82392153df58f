from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from cauvis_lit.evaluation.analysis import analyse_domain
from cauvis_lit.evaluation.metrics import METRICS, score_domain, summarise
from cauvis_lit.utils.outputs import OutputFolder
from cauvis_lit.visualization.report import write_report
from cauvis_lit.visualization.report.tables import class_rates, confusion_matrix, main_labels
from cauvis_lit.visualization.table import metrics_table
from tests.helpers import as_boxes

A, B = (10, 20, 50, 60), (100, 20, 150, 60)
DAY = [(0, 0, *A, 0), (1, 1, *B, 0)], [(0, 0, *A, 0.75), (1, 1, *B, 0.5), (1, 0, *A, 0.25)]
NIGHT = [(0, 0, *A, 0), (0, 1, *B, 0), (1, 1, *B, 0)], [(0, 0, *A, 0.5), (0, 0, *B, 0.5)]
NIGHT[1].append((1, 1, *B, 0.25))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.parts = [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.parts.append(data)


class Images:
    """What a report needs of a split: two images of noise, which JPEG cannot shrink."""

    def __init__(self, name="photo", size=(200, 100)):
        self.name = name
        noise = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
        for index in range(2):
            Image.fromarray(noise).save(self.path(index))

    def __len__(self):
        return 2

    def path(self, index):
        return Path(f"{self.name}{index}.bmp").absolute()


def report(domains, classes=("car", "bus"), images=None, score=score_domain):
    scores, analyses, threshold = {}, {}, None
    for name, rows in domains.items():
        truth, detections = as_boxes(*rows)
        scores[name] = score(detections, truth, 2, classes, 0)
        analyses[name] = analyse_domain(detections, truth, len(classes), threshold)
        threshold = analyses[name].threshold
    metrics = summarise(scores) | {"checkpoint": "best.ckpt", "checkpoint_step": 6}
    splits = dict.fromkeys(domains, images or Images())
    return write_report(OutputFolder(Path(), "fit"), Path(), metrics, analyses, splits)


def test_a_page_worked_by_hand():
    page = Page(report({"day": DAY, "night": NIGHT}))
    assert "77.3 ap50 in night , the unseen domain: 77% of the source's" in page.text
    assert "predict --threshold 0.376" in page.text
    # Precision, recall, F1, false positives per image, and its own best threshold.
    assert "day source 100.0 100.0 100.0 0.00 0.376 night 50.0 33.3 40.0 0.50 0.125" in page.text
    assert "car 100.0 1 100.0 1 bus 100.0 1 54.5 2" in page.text
    assert "bus as car (1)" in page.text
    assert "car 0.50, is bus photo0.bmp wrong class: 1 · correct: 1" in page.text
    [box] = [more for _, more in page.tags if more.get("class", "").startswith("box missed ")]
    assert box["style"] == "left:50.0%;top:20.0%;width:25.0%;height:40.0%"


def test_a_false_positive_on_a_detected_object_of_its_class_is_called_a_duplicate():
    detections = [(0, 0, *A, 0.9), (0, 0, *A, 0.8), (0, 1, *A, 0.7), (0, 0, *B, 0.6)]
    parts = set(Page(report({"day": DAY, "night": (DAY[0], detections)})).parts)
    assert {"car 0.90", "car 0.80, a duplicate", "bus 0.70", "car 0.60"} <= parts


@pytest.mark.parametrize(("min_size", "shown"), [(0, False), (45, True)])
def test_the_papers_metric_is_shown_only_if_it_differs_from_ap50(min_size, shown, capsys):
    def score(*arguments):
        return score_domain(*arguments[:-1], min_size)

    page = Page(report({"day": DAY, "night": NIGHT}, score=score))
    truth, detections = as_boxes(*NIGHT)
    Console().print(metrics_table(summarise({"night": score(detections, truth, 2, "ab", 0)})))
    for text in (page.text, capsys.readouterr().out):
        assert ("ap50_published" in text, "map_50" in text) == (shown, True)


def test_a_crowd_of_errors_shows_few_labels_until_it_is_enlarged():
    corners = [(x, y) for x in range(0, 200, 12) for y in range(0, 48, 12)]
    truth = [(0, 0, x, y, x + 8, y + 8, 0) for x, y in corners]
    tags = Page(report({"day": DAY, "crowd": (truth, [])})).tags
    boxes = [more["class"].split() for _, more in tags if "box missed " in more.get("class", "")]
    small, large = (sum(size in box for box in boxes) for size in ("small", "large"))
    assert len(boxes) == len(corners)
    assert 0 < small < len(corners) / 4 < large


def test_it_needs_nothing_else_and_names_no_folder():
    path = report({"day": DAY, "night": NIGHT})
    tags = Page(path).tags
    links = [more[key] for _, more in tags for key in ("src", "href") if key in more]
    assert {link.partition(",")[0][:8] for link in links} == {"data:ima", "#domain-"}
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert not any(part in path.read_text() for part in ("url(", "@import", str(Path.cwd())))


@pytest.mark.parametrize(
    "name", ["<b x=1>&amp;", "\"'><i>", "_$\\frac$", "{{ 7*7 }}", "自行车 سيارة", "items", "-->"]
)
def test_names_stay_text(name):
    plain = Page(report({"day": DAY, "night": NIGHT}))
    page = Page(report({name: DAY, f"{name}2": NIGHT}, [name, f"{name}3"], Images(name)))
    assert [(tag, *more) for tag, more in page.tags] == [(tag, *more) for tag, more in plain.tags]
    assert {name, f"{name}2", f"{name}3", f"{name}0.bmp"} <= set(page.parts)


def test_a_file_name_that_is_not_utf8_is_shown():
    assert "caf?0.bmp" in Page(report({"day": NIGHT}, images=Images("caf\udce9"))).text


@pytest.mark.parametrize(
    ("domains", "expected"),
    [
        ({"day": DAY}, "No image has an error"),
        ({"day": (DAY[0], []), "night": NIGHT}, "no threshold to suggest"),
        ({"day": DAY, "empty": ([], NIGHT[1])}, "no ground truth"),
        ({"empty": ([], []), "night": NIGHT}, "no ground truth"),
        ({"hard": ([(0, 0, *A, 1)], [(0, 0, *A, 0.9)])}, "no ground truth"),
    ],
)
def test_it_says_what_is_missing(domains, expected):
    page = Page(report(domains))
    assert expected in page.text
    assert "There are no loss curves" in page.text
    values = " ".join(
        str(value) for tag, more in page.tags if tag != "img" for value in more.items()
    )
    assert not any(word in page.text + values for word in ("nan", "None"))


def test_an_image_that_was_deleted_is_left_out():
    images = Images()
    images.path(0).unlink()
    page = Page(report({"day": DAY, "night": NIGHT}, images=images))
    assert "can no longer be read: No such file" in page.text
    assert [more["alt"] for tag, more in page.tags if tag == "img"] == ["photo1.bmp"]


def test_it_replaces_its_own_page_but_not_a_users():
    assert report({"day": DAY}) == report({"night": NIGHT}) == Path("report.html")
    Path("report.html").write_text("<!DOCTYPE html>\nmine")
    Path("report-2.html").mkdir()
    assert report({"day": DAY}) == report({"night": NIGHT}) == Path("report-3.html")
    assert Path("report.html").read_text().endswith("mine")


def test_a_thousand_classes_in_ten_domains_make_a_small_page():
    def score(detections, truth, images, classes, _):  # COCO's metrics would take a minute.
        row = dict.fromkeys(METRICS, 0.5) | {"boxes": 1}
        return row | {"images": images, "classes": dict.fromkeys(classes, row)}

    truth = [(n // 500, n, *A, 0) for n in range(1000)]
    detections = [(n // 500, n, *A, 0.5) for n in range(0, 1000, 2)]
    classes = [f"the class of number {n}" for n in range(1000)]
    domains = dict.fromkeys("abcdefghij", (truth, detections))
    path = report(domains, classes, Images(size=(1000, 600)), score)
    assert path.stat().st_size < 5e6
    assert all(part in path.read_text() for part in ("980 more", classes[-1], "(240 are drawn)"))


def test_rare_classes_share_a_row_and_a_column():
    truth = [(0, 3, *A, 0), (0, 3, *B, 0), (1, 0, *A, 0), (1, 1, *B, 0)]
    truth, detections = as_boxes(
        truth, [(0, 3, *A, 1), (0, 1, *B, 1), (1, 0, *A, 1), (2, 3, *A, 1)]
    )
    analysis = analyse_domain(detections, truth, 4, 0.5)
    assert (main_labels([analysis], 1), main_labels([analysis], 9)) == ([3], [0, 1, 3])
    matrix = confusion_matrix(analysis, "abcd", [3])
    assert (matrix.names, matrix.others, matrix.mistakes) == (["d"], 2, [("d", "b", 1)])
    assert matrix.counts.tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 0]]
    np.testing.assert_equal(class_rates(analysis, 4), [[1, 1], [0, 0], [np.nan] * 2, [0.5] * 2])
