import json

import numpy as np
import pytest

from ivyolo import evaluate
from ivyolo.imaging.images import as_visible
from tests.data.support import write


def figures_of(folder, names, labelled, results, **options):
    """Boxes are (class, place in a row), and results also have a score."""

    def entry(number, place, score=1):
        box = [10 + 50 * place, 10, 30, 60]
        return {"image_id": 1, "category_id": number, "bbox": box, "score": score}

    labels = {
        "images": [{"id": 1, "file_name": "set06_V000_I1.jpg"}, {"id": 2, "file_name": "set09_V0"}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
        "annotations": [entry(*row) for row in labelled],
    }
    write(folder, {"l.json": labels, "r.json": [entry(*row) for row in results]})
    evaluate(data=folder / "l.json", detections=folder / "r.json", out=folder / "out", **options)
    return json.loads((folder / "out/figures.json").read_text())


def test_confusion_and_f1(tmp_path):
    results = [(0, 0, 0.905), (0, 1, 0.605), (1, 3, 0.9), (0, 2, 0.205), (0, 4, 0.105)]
    figures = figures_of(tmp_path, ["a", "b"], [(0, 0), (1, 1), (0, 2)], results)
    assert figures["confusion"]["true_by_detected"] == [[1, 0, 1], [1, 0, 0], [0, 1, 0]]
    assert figures["confidences"] == pytest.approx(np.arange(101) / 100)
    # Of a's two objects: found, a false positive, found, a false positive.
    expected = [4 / 6] * 11 + [4 / 5] * 10 + [2 / 4] * 40 + [2 / 3] * 30 + [0] * 10
    assert figures["f1_by_confidence"] == {"a": pytest.approx(expected), "b": [0] * 101}
    charts = {path.name for path in (tmp_path / "out").glob("*.png")}
    assert charts == {"confusion.png", "f1_confidence.png", "precision_recall.png"}


def test_the_miss_rate_curve(tmp_path):
    results = [(0, 0, 5), (0, 7, -1), (0, 1, -2)]
    labelled = [(0, place) for place in range(4)]
    figures = figures_of(tmp_path, ["person"], labelled, results, protocol="kaist")
    allowed = np.array(figures["false_positives_per_image"])
    # One false positive is 0.5 an image over both images, and 1 over the day's one image.
    assert figures["miss_rate"] == {
        "all": np.where(allowed >= 0.5, 0.5, 0.75).tolist(),
        "day": np.where(allowed >= 1, 0.5, 0.75).tolist(),
    }
    assert (figures["confidences"][0], figures["confidences"][-1]) == (-2, 5)
    assert (tmp_path / "out/miss_rate.png").stat().st_size > 0


@pytest.mark.filterwarnings("error")
def test_names_in_any_script_are_drawn(tmp_path):
    """Letters that a font lacks would be the same box for both names."""
    for name in ("行人", "汽车"):
        figures_of(tmp_path / name, [name], [(0, 0)], [(0, 0)])
    for chart in ("confusion.png", "precision_recall.png"):
        first, second = (as_visible(tmp_path / name / "out" / chart) for name in ("行人", "汽车"))
        assert (first != second).any(2).sum() > 100
