"""What is trained, what is measured on it, and the table in which that goes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bench.accuracy import fusions
from bench.accuracy.distillation import Distillation
from ivyolo import IVYOLO, Detector, evaluate
from ivyolo.model.config import RECOMMENDED_BACKBONE
from ivyolo.model.mobilenet import MobileNetBranch
from ivyolo.model.network import OwnModel
from ivyolo.training.config import PRESETS, Recipe
from ivyolo.training.loop import Run
from ivyolo.training.objective import ExtraLoss

SEEDS = (11, 12, 13)  # nothing was tuned on these; seeds 0 to 2 and 7 were used for that
Figures = dict[str, float]


def mean_ap(detector: Detector | Path, data: Path, **options: Any) -> Figures:
    scores = evaluate(detector, data, **options)
    return {name: scores[name] for name in ("mAP50", "mAP50-95")}


@dataclass(frozen=True)
class Experiment:
    """A row of a table. It is one run for each seed, at 320 pixels and batch 16 unless stated."""

    name: str
    data: str
    epochs: int
    measure: Callable[["Experiment", Run, Path], Figures]
    settings: Mapping[str, Any] = field(default_factory=dict)  # further fields of TrainConfig
    seeds: Sequence[int] = SEEDS
    model: OwnModel | None = None
    make_extra_loss: Callable[[], ExtraLoss] | None = None
    fine_tunes: "Experiment | None" = None  # starts from the last weights of that one's run


def under_conditions(experiment: Experiment, run: Run, data: Path) -> Figures:
    """The last epoch's scores, and a pair's mAP50 with a camera missing or shifted."""
    detector = Detector.load(run.last, model=experiment.model)
    figures = mean_ap(detector, data)
    if "cameras" not in experiment.settings:
        for condition in ("infrared-only", "visible-only", "shifted"):
            figures[f"mAP50, {condition}"] = mean_ap(detector, data, condition=condition)["mAP50"]
        figures["% kept, shifted"] = 100 * figures["mAP50, shifted"] / max(figures["mAP50"], 1e-9)
    return figures


def on_test_split(experiment: Experiment, run: Run, data: Path) -> Figures:
    """The test scores of the epoch that the validation split chose."""
    return mean_ap(run.best, data, split="test")


def before_and_after(experiment: Experiment, run: Run, data: Path) -> Figures:
    """The validation scores of the starting weights, the best epoch and the last."""
    scored = [row for row in run.history if row["mAP50"] is not None]
    rows = {
        "start": scored[0],
        "best": max(scored, key=lambda row: row["mAP50-95"]),
        "last": scored[-1],
    }
    return {
        f"{metric}, {when}": row[metric]
        for metric in ("mAP50", "mAP50-95")
        for when, row in rows.items()
    }


def by_both_overlaps(experiment: Experiment, run: Run, data: Path) -> Figures:
    by_probiou = mean_ap(run.last, data, protocol="probiou")
    return mean_ap(run.last, data) | {f"{name} by ProbIoU": by_probiou[name] for name in by_probiou}


def by_nms_threshold(experiment: Experiment, run: Run, data: Path) -> Figures:
    """mAP50 in float32, and in the default precision at several NMS thresholds."""
    figures = {"float32, 0.5": mean_ap(Detector.load(run.last, precision="float32"), data)["mAP50"]}
    for iou in (0.4, 0.5, 0.55, 0.6, 0.7):
        figures[f"auto, {iou}"] = mean_ap(run.last, data, iou=iou)["mAP50"]
    return figures


def fusion_as_sum(experiment: Experiment, run: Run, data: Path) -> Figures:
    percentages = fusions.explained_by_sum(run.last, data)
    return dict(zip(("P2", "P3", "P4", "P5"), percentages, strict=True))


def _ablation(name: str, model: OwnModel | None = None, **settings: Any) -> Experiment:
    return Experiment(name, "street", 20, under_conditions, settings, model=model)


def _fifth_of_hit_uav(name: str, **settings: Any) -> Experiment:
    return Experiment(name, "hit-uav-fifth", 30, on_test_split, PRETRAINED | settings)


def _fine_tuning(name: str, data: str, epochs: int) -> Experiment:
    return Experiment(name, data, epochs, before_and_after, fine_tunes=SCRATCH)


PRETRAINED = {"backbone": RECOMMENDED_BACKBONE}
SCRATCH = Experiment("street-scratch", "street", 40, under_conditions)

# Experiments of one name share their runs.
TABLES = {
    "street": [
        Experiment("street-pretrained", "street", 40, under_conditions, PRETRAINED),
        Experiment(
            "street-pretrained-distilled",
            "street",
            40,
            under_conditions,
            PRETRAINED,
            seeds=SEEDS[:1],
            make_extra_loss=partial(Distillation, MobileNetBranch.widths[-2:]),
        ),
        SCRATCH,
        Experiment("tenth-pretrained", "street-tenth", 40, under_conditions, PRETRAINED),
        Experiment("tenth-scratch", "street-tenth", 40, under_conditions),
    ],
    "hit-uav": [
        _fifth_of_hit_uav("fifth-rotated"),
        _fifth_of_hit_uav("fifth-rotated-no-rare-sampling", recipe=Recipe(rare_threshold=0)),
        Experiment(
            "all-upright-640",
            "hit-uav",
            36,
            on_test_split,
            {"image_size": 640, "recipe": Recipe(rare_threshold=1), **PRETRAINED},
            seeds=SEEDS[:1],
        ),
    ],
    "fine-tuning": [
        _fine_tuning("tune-on-flir", "flir", 40),
        _fine_tuning("tune-on-street", "street", 3),
    ],
    "ablations": [
        _ablation("default"),
        _ablation("no-bi-fusion", bi_fusion=False),
        _ablation("aligned-bi-fusion", partial(IVYOLO, fusion=fusions.AlignedBiFusion)),
        _ablation("no-shuffle-spp", shuffle_spp=False),
        _ablation("no-p2", p2=False),
        _ablation("piou2", recipe=Recipe(box_loss="piou2")),
        _ablation("infrared-alone", cameras="infrared"),
        _ablation("visible-alone", cameras="visible"),
        _ablation("paper-preset", recipe=PRESETS["paper"]),
    ],
    "rotated-loss": [
        Experiment(
            f"rotated-{loss}",
            "street-rotated",
            20,
            by_both_overlaps,
            {"recipe": Recipe(box_loss=loss)},
        )
        for loss in ("focaler-ciou", "probiou")
    ],
    "nms": [Experiment(SCRATCH.name, SCRATCH.data, SCRATCH.epochs, by_nms_threshold)],
    "fusion": [Experiment(SCRATCH.name, SCRATCH.data, SCRATCH.epochs, fusion_as_sum)],
}
