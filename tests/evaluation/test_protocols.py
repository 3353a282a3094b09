import math
from collections import defaultdict

import numpy as np
import pytest
import torch

from ivyolo import boxes, evaluate
from ivyolo.evaluation.overlaps import quadrilateral_iou
from tests import oracles
from tests.data.support import voc, write
from tests.evaluation.support import coco_problem, pycocotools_scores, rotated_problem
from tests.ops.scenes import clustered


@pytest.mark.parametrize(
    ("seed", "images", "detections", "whole"),
    [(0, 40, 30, True), (1, 40, 30, False), (2, 6, 400, True), (3, 2, 3, True)],
)
def test_coco_equals_pycocotools(tmp_path, seed, images, detections, whole):
    pytest.importorskip("pycocotools")
    labels, results = coco_problem(seed, images, detections, whole)
    write(tmp_path, {"labels.json": labels, "results.json": results})
    scores = evaluate(data=tmp_path / "labels.json", detections=tmp_path / "results.json")
    assert scores.summary == pytest.approx(
        pycocotools_scores(tmp_path / "labels.json", tmp_path / "results.json"), abs=1e-8
    )
    assert "class 11" not in scores.classes
    assert any("limit of 100" in note for note in scores.notes) == (detections > 300)


def test_no_detections_score_zero(tmp_path):
    write(tmp_path, {"labels.json": coco_problem(0)[0], "results.json": []})
    for protocol in ("coco", "dota", "probiou"):
        assert (
            evaluate(
                data=tmp_path / "labels.json",
                detections=tmp_path / "results.json",
                protocol=protocol,
            )["mAP50"]
            == 0
        )


def test_quadrilaterals_against_clipping():
    windows = boxes.to_corners(clustered(200, 40).double() + 5000).numpy()
    subjects = windows[::-1, ::-1] + np.random.default_rng(0).uniform(-3, 3, windows.shape)
    subjects[::5, 0] = 0.4 * subjects[::5, 0] + 0.6 * subjects[::5, 2]  # a dent
    subjects[:9] = windows[:9] = windows[:9].round()
    expected = list(map(oracles.polygon_iou, subjects.tolist(), windows.tolist()))
    assert quadrilateral_iou(subjects, windows).tolist() == pytest.approx(expected, abs=1e-10)


def dota_by_hand(folder):
    truths = defaultdict(list)
    for path in (folder / "labelTxt").iterdir():
        for fields in map(str.split, path.read_text().splitlines()):
            if len(fields) == 10:
                truths[fields[8], path.stem].append(
                    (np.reshape(fields[:8], (4, 2)).astype(float), fields[9] != "0")
                )
    aps = {}
    for path in (folder / "detections").iterdir():
        name, used, verdicts = path.stem[6:], set(), []
        for image, _, *corners in sorted(
            map(str.split, path.read_text().splitlines()), key=lambda r: (-float(r[1]), r[0])
        ):
            own = np.reshape(corners, (4, 2)).astype(float)
            ious = [
                oracles.polygon_iou(other.tolist(), own.tolist())
                if np.abs(other - own).max() < 2 * np.ptp(own, axis=0).sum()
                else 0
                for other, _ in truths[name, image]
            ]
            best = int(np.argmax(ious or [0]))
            if max(ious, default=0) <= 0.5:
                verdicts.append(False)
            elif not truths[name, image][best][1]:
                verdicts.append((image, best) not in used)
                used.add((image, best))
        total = sum(
            not hard for (own, _), rows in truths.items() if own == name for _, hard in rows
        )
        hits = np.cumsum(verdicts)
        precision = hits / np.arange(1, len(hits) + 1)
        aps[name] = (
            sum(precision[hits / total >= t].max(initial=0) for t in np.arange(0, 1.1, 0.1)) / 0.11
        )
    return aps


def assert_dota_agrees(folder):
    scores = evaluate(data=folder, detections=folder / "detections", protocol="dota")
    assert {name: own["AP50"] for name, own in scores.classes.items()} == pytest.approx(
        dota_by_hand(folder)
    )


def test_dota_on_generated_files(tmp_path):
    def rows(corners):
        return [" ".join(f"{value:.1f}" for value in row) for row in corners.flatten(1).tolist()]

    found = []
    for image in ("P1", "P2"):
        candidates = boxes.to_corners(clustered(200, 150))
        labelled = rows(candidates[:10] + torch.randn(10, 4, 2) * 2)
        write(
            tmp_path,
            {
                f"labelTxt/{image}.txt": "\n".join(
                    f"{row} ship {int(n % 4 == 0)}" for n, row in enumerate(labelled)
                )
            },
        )
        found += [
            f"{image} {torch.rand(()):.5f} {row}"
            for row in rows(candidates[10:40] + torch.randn(30, 1, 2) * 5)
        ]
    assert_dota_agrees(write(tmp_path, {"detections/Task1_ship.txt": "\n".join(found)}))


def test_dota_on_real_files(real_data):
    assert_dota_agrees(real_data / "dota")


def test_rotated_boxes_match_by_true_iou_or_by_probiou(tmp_path):
    truth, guess = [50, 50, 40, 10, 0.3], [50, 50, 40, 10, 0.75]
    assert (
        oracles.box_iou(truth, guess)
        < 0.5
        < boxes.probiou(torch.tensor(truth), torch.tensor(guess))
        < 0.55
    )
    entry = {"image_id": 1, "category_id": 1}
    labels = {
        "images": [{"id": 1}],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": [entry | {"rbox": truth}],
    }
    write(tmp_path, {"l.json": labels, "r.json": [entry | {"rbox": guess, "score": 1}]})
    scores = [
        evaluate(data=tmp_path / "l.json", detections=tmp_path / "r.json", protocol=p)
        for p in ("coco", "probiou")
    ]
    assert [scores[0]["mAP50"], scores[1]["mAP50"], scores[1]["mAP50-95"]] == pytest.approx(
        [0, 99.5, 9.95]
    )


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("MLPD", (7.58, 7.95, 6.95)),
        ("MBNet", (8.13, 8.28, 7.86)),
        ("Fusion-RPN+BF", (18.29, 19.57, 16.27)),
    ],
)
def test_kaists_published_miss_rates(real_data, name, published):
    folder = real_data / "kaist"
    scores = evaluate(
        data=folder / "KAIST_annotation.json",
        detections=folder / f"results/{name}_result.txt",
        protocol="kaist",
    )
    assert tuple(round(rate, 2) for rate in scores["miss_rate"].values()) == published


def test_kaists_rules(tmp_path):
    people = [([10, 10, 30, 60], 0), ([100, 10, 30, 60], 1), ([200, 10, 30, 60], 0)]
    excused = [([300, 10, 30, 54], 0), ([400, 10, 30, 60], 2), ([4, 100, 30, 60], 0)]
    labels = {
        "images": [{"id": n, "im_name": f"set0{6 + 3 * n}/V000/I1"} for n in range(2)],
        "categories": [{"id": 1, "name": "person"}],
        "annotations": [
            {"image_id": 0, "category_id": 1, "bbox": box, "occlusion": o}
            for box, o in people + excused
        ],
    }
    results = "1,300,10,9,9,9\n1,10,10,30,60,5\n2,10,10,30,60,-1\n1,100,10,30,60,-2"
    write(tmp_path, {"l.json": labels, "r.txt": results})
    rates = evaluate(data=tmp_path / "l.json", detections=tmp_path / "r.txt", protocol="kaist")[
        "miss_rate"
    ]
    # The false alarm is half of one an image, which two of the nine points allow.
    assert rates == pytest.approx(
        {
            "all": 100 * math.prod([2 / 3] * 7 + [1 / 3] * 2) ** (1 / 9),
            "day": 100 / 3,
            "night": None,
        }
    )


def test_probiou_gives_the_figures_of_ultralytics(tmp_path):
    """Recorded from Ultralytics 8.4.190: batch_probiou, match_predictions and ap_per_class."""
    labels, results = rotated_problem()
    write(tmp_path, {"l.json": labels, "r.json": results})
    scores = evaluate(data=tmp_path / "l.json", detections=tmp_path / "r.json", protocol="probiou")
    recorded = {"mAP50": 59.477296213, "mAP75": 46.730641184, "mAP50-95": 42.622945240}
    assert scores.summary == pytest.approx(recorded, abs=1e-6)


def test_an_area_that_is_not_cared_for_excuses_every_class(tmp_path):
    labels = voc(("car", 0, 0, 9, 9), ("person", 20, 0, 29, 9), ("DontCare", 0, 30, 60, 60))
    results = [
        {"image_id": "a", "category_name": name, "bbox": box, "score": score}
        for name, x in (("car", 0), ("person", 20))
        for box, score in (([x, 0, 9, 9], 0.5), ([x, 40, 9, 9], 0.9))
    ]
    write(tmp_path, {"data/thermal/a.png": 1, "data/Annotations/a.xml": labels, "r.json": results})
    assert evaluate(data=tmp_path / "data", detections=tmp_path / "r.json")["mAP50"] == 100
