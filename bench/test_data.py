"""Opening a large data set, scoring many detections, and starting the command line."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from ivyolo import evaluate
from ivyolo.data import open_dataset
from tests.data.support import voc, write
from tests.evaluation.support import coco_problem, pycocotools_scores
from tests.ops.scenes import scattered

PAIRS = 28_000


@pytest.mark.parametrize("labels", ["YOLO", "DroneVehicle"])
def test_opening(labels, tmp_path, race):
    """With 16 objects a pair, as in DroneVehicle."""
    names, text = ("visible/0.jpg", "infrared/0.jpg", "labels/0.txt"), "0 .5 .5 .25 .125\n" * 16
    if labels == "DroneVehicle":
        names = "val/valimg/0.jpg", "val/valimgr/0.jpg", "val/vallabelr/0.xml"
        text = voc(*[("car", 110, 108, 130, 108, 130, 124, 110, 124)] * 16)
    write(tmp_path, dict(zip(names, (50, 60, text), strict=True)))
    for name in names:
        content = (tmp_path / name).read_bytes()
        for index in range(1, PAIRS):
            (tmp_path / name).with_stem(str(index)).write_bytes(content)

    def call():
        assert len(open_dataset(tmp_path, "all")) == PAIRS

    race("commands", f"`open_dataset`, {PAIRS:,} pairs, {labels} labels", "ivyolo", call)


@pytest.fixture(scope="module", params=[900, 9000])
def problem(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    labels, results = coco_problem(0, request.param, detections=300, whole=False)
    write(folder, {"labels.json": labels, "results.json": results})
    return request.param, folder / "labels.json", folder / "results.json", []


@pytest.mark.parametrize("contender", ["ivyolo", "pycocotools"])
def test_scoring(contender, problem, race):
    """From the two JSON files to the figures, which must agree."""
    images, labels, results, seen = problem
    if contender == "pycocotools":
        pytest.importorskip("pycocotools")

    def call():
        ours = contender == "ivyolo"
        scores = (
            evaluate(data=labels, detections=results)
            if ours
            else pycocotools_scores(labels, results)
        )
        seen.append(scores["mAP50-95"])

    race("commands", f"`evaluate`, {images:,} images of 300 detections", contender, call)
    assert seen == pytest.approx([seen[0]] * len(seen), abs=1e-6)


def test_help(race):
    def call():
        assert b"predict" in subprocess.check_output([sys.executable, "-m", "ivyolo", "--help"])

    race("commands", "`ivyolo --help`", "ivyolo", call, budget=1)


def test_the_probiou_protocol_is_that_of_ultralytics(ultralytics, tmp_path):
    """Not a timing. It stands here because Ultralytics is installed only as a benchmark peer."""
    from ultralytics.engine.validator import BaseValidator
    from ultralytics.utils.metrics import ap_per_class, batch_probiou

    judge = object.__new__(BaseValidator)
    judge.iouv = torch.linspace(0.5, 0.95, 10)
    labels, results, tables = [], [], []
    for image in range(50):
        truth, classes, near = scattered(12, 200), torch.randint(3, (12,)), torch.randint(12, (40,))
        found = truth[near] + torch.randn(40, 5) * torch.tensor([4, 4, 3, 3, 0.2]) * torch.rand(
            40, 1
        )
        scores, guesses = (
            torch.rand(40).sort(descending=True).values,
            classes[near].roll(int(image % 9 == 0)),
        )
        right = judge.match_predictions(guesses, classes, batch_probiou(truth, found))
        tables.append((right, scores, guesses, classes))
        for entries, *columns in (
            (labels, truth, classes, scores),
            (results, found, guesses, scores),
        ):
            entries += [
                {"image_id": image, "rbox": box, "category_id": number, "score": score}
                for box, number, score in zip(
                    *(column.tolist() for column in columns), strict=False
                )
            ]
    theirs = 100 * ap_per_class(*map(np.concatenate, zip(*tables, strict=True)))[5]

    file = {"images": [{"id": n} for n in range(50)], "annotations": labels}
    file["categories"] = [{"id": n, "name": f"class {n}"} for n in range(3)]
    write(tmp_path, {"l.json": file, "r.json": results})
    ours = evaluate(data=tmp_path / "l.json", detections=tmp_path / "r.json", protocol="probiou")
    assert [ours["mAP50"], ours["mAP50-95"]] == pytest.approx(
        [theirs[:, 0].mean(), theirs.mean()], abs=1e-6
    )
