"""Train the runs behind the accuracy tables of docs/training.md, and rewrite those tables.

    python -m bench.accuracy DATA OUT [RUN ...]

Finished runs in OUT are kept and interrupted ones resume. With RUN names it trains only those, so
that several processes can share the work.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import cv2
import numpy as np

from bench.pages import rewrite_table
from ivyolo import Detector, TrainConfig, boxes, evaluate, train
from ivyolo._support.files import write_json
from ivyolo.allocator import keep_freed_memory
from ivyolo.data import open_dataset
from ivyolo.evaluation.evaluator import CONDITIONS
from ivyolo.imaging.images import write_image
from ivyolo.imaging.preparation import BLANK
from ivyolo.inference.detector import IOU
from ivyolo.training.config import PRESETS, Recipe

SEEDS = {f"seed-{seed}": {"epochs": 40, "seed": seed, "validate_every": 1} for seed in range(3)}
ABLATIONS = {
    "default": {},
    "no-bi-fusion": {"bi_fusion": False},
    "no-shuffle-spp": {"shuffle_spp": False},
    "no-p2": {"p2": False},
    "piou2": {"recipe": Recipe(box_loss="piou2")},
    "infrared-alone": {"cameras": "infrared"},
    "visible-alone": {"cameras": "visible"},
    "paper-preset": {"recipe": PRESETS["paper"]},
}
TURNED = {
    f"turned-{loss}": {"recipe": Recipe(box_loss=loss)} for loss in ("focaler-ciou", "probiou")
}
RUNS = SEEDS | ABLATIONS | TURNED


def turn_pairs(data: Path, folder: Path) -> None:
    """Write ``data`` with each pair turned about its centre by a seeded angle."""
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        dataset = open_dataset(data, split)
        for kind in ("visible", "infrared", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index, sample in enumerate(dataset):
            size = np.array(sample.infrared.shape[::-1])
            matrix = cv2.getRotationMatrix2D((size - 1) / 2, random.uniform(-180, 180), 1)
            name = f"{split}/{split}{index}"
            for camera in ("visible", "infrared"):
                image = getattr(sample, camera)
                turned = cv2.warpAffine(image, matrix, size, borderValue=(BLANK,) * 3)
                write_image(folder / camera / f"{name}.png", turned)
            corners = boxes.to_corners(sample.boxes).numpy() - 0.5
            corners = (corners @ matrix[:, :2].T + matrix[:, 2] + 0.5) / size
            shows = (np.abs(corners.mean(1) - 0.5) < 0.5).all(1)
            rows = np.column_stack((sample.labels, corners.reshape(-1, 8)))[shows]
            np.savetxt(folder / "labels" / f"{name}.txt", rows, "%.6g")
    settings = {"train": "visible/train", "val": "visible/val", "names": dataset.names}
    write_json(folder / "data.yaml", settings)


def trained(name: str, data: Path, out: Path) -> tuple[Detector, Path]:
    """The last epoch's weights of a run, and the data set to score them on."""
    if name in TURNED:
        if not (out / "turned/data.yaml").exists():
            shutil.rmtree(out / "turned", ignore_errors=True)
            turn_pairs(data, out / "turned")
        data = out / "turned"
    config = TrainConfig(data, out / name, 20, 16, image_size=320, validate_every=20, resume=True)
    return Detector.load(train(replace(config, **RUNS[name])).last), data


def figures(detector: Detector, data: Path, **options: Any) -> list[float]:
    scores = evaluate(detector, data, **options)
    return [scores["mAP50"], scores["mAP50-95"]]


def write_tables(data: Path, out: Path) -> None:
    runs = {name: trained(name, data, out) for name in RUNS}
    rows = {
        name: figures(*runs[name])
        + [figures(*runs[name], condition=case)[0] for case in list(CONDITIONS)[1:]]
        for name in SEEDS
    }
    means = [mean(column) for column in zip(*rows.values(), strict=True)]
    shares = [f"{score:.1f} ({score / means[0]:.0%})" for score in means[2:]]
    rewrite_table(
        "training",
        "seeds",
        ["Run", "mAP50", "mAP50-95", *(f"mAP50, {case}" for case in list(CONDITIONS)[1:])],
        [*([name, *row] for name, row in rows.items()), ["mean", *means[:2], *shares]],
    )

    def over_seeds(precision: str, iou: float) -> list[str]:
        detectors = (
            Detector.load(out / n / "last.safetensors", precision=precision) for n in SEEDS
        )
        columns = zip(*(figures(detector, data, iou=iou) for detector in detectors), strict=True)
        return [precision, str(iou), *(f"{mean(column):.2f}" for column in columns)]

    rows = [
        over_seeds("float32", IOU),
        *(over_seeds("auto", iou) for iou in (0.4, 0.5, 0.55, 0.6, 0.7)),
    ]
    rewrite_table("training", "settings", ["Precision", "NMS IoU", "mAP50", "mAP50-95"], rows)
    rows = [[name, *figures(*runs[name])] for name in ABLATIONS]
    rewrite_table("training", "ablations", ["Run", "mAP50", "mAP50-95"], rows)
    rewrite_table(
        "training",
        "turned",
        ["Run", "mAP50", "mAP50-95", "mAP50 by ProbIoU", "mAP50-95 by ProbIoU"],
        [[n, *figures(*runs[n]), *figures(*runs[n], protocol="probiou")] for n in TURNED],
    )


if __name__ == "__main__":
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= RUNS.keys():
        sys.exit(f"{__doc__}\nRuns: {', '.join(RUNS)}")
    keep_freed_memory()
    source, destination = map(Path, sys.argv[1:3])
    for run in sys.argv[3:]:
        print(run, figures(*trained(run, source, destination)), flush=True)
    if not sys.argv[3:]:
        write_tables(source, destination)
