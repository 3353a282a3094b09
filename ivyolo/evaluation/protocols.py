"""The four ways of scoring. They differ in the overlap, in what counts, and in the final figure."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ivyolo import boxes
from ivyolo.data.formats.annotation import Kind
from ivyolo.data.tables import GroundTruth, PredictionTable
from ivyolo.errors import InputError
from ivyolo.evaluation.curves import FALSE_POSITIVES_PER_IMAGE, RECALLS, Curve
from ivyolo.evaluation.matcher import CurvesByClass, Matcher
from ivyolo.evaluation.matching import ranks_within
from ivyolo.evaluation.overlaps import Pairs, quadrilateral_iou, with_coverage
from ivyolo.evaluation.scores import Scores

_TEN_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_ONE_HALF = np.array([0.5])
_COCO_AREAS = {
    "all": (0, 1e10),
    "small": (0, 32**2),
    "medium": (32**2, 96**2),
    "large": (96**2, 1e10),
}
_COCO_LIMIT = 100
_KAIST_DAY_SETS = (0, 1, 2, 6, 7, 8)


@dataclass(frozen=True)
class _Result:
    summary: dict[str, Any]  # in per cent
    curves: CurvesByClass
    average_precisions: dict[int, dict[str, float]]  # by class, from 0 to 1
    miss_rate_curves: dict[str, np.ndarray] = field(default_factory=dict)


def _mean_in_percent(values: Iterable[float]) -> float | None:
    values = list(values)
    return 100 * float(np.mean(values)) if values else None


def _area_at_101_recalls(curve: Curve) -> float:
    return curve.precision_at(RECALLS).mean()


def _over_ten_thresholds(curves: CurvesByClass, area: Callable[[Curve], float]) -> _Result:
    by_class = {}
    for label, class_curves in curves.items():
        areas = [area(curve) for curve in class_curves]
        by_class[label] = {"AP50": areas[0], "AP75": areas[5], "AP50-95": float(np.mean(areas))}
    summary = {
        f"m{name}": _mean_in_percent(figures[name] for figures in by_class.values())
        for name in ("AP50", "AP50-95", "AP75")
    }
    return _Result(summary, curves, by_class)


def _mean_recall(curves: CurvesByClass) -> float | None:
    every_curve = (curve for class_curves in curves.values() for curve in class_curves)
    return _mean_in_percent(len(curve.scores) / curve.objects for curve in every_curve)


def _coco(matcher: Matcher) -> _Result:
    """Lin et al. 2014, "Microsoft COCO: Common Objects in Context", as pycocotools scores it."""
    ground_truth, predictions = matcher.ground_truth, matcher.predictions
    smallest, largest = np.array(list(_COCO_AREAS.values())).T

    def in_range(areas: np.ndarray) -> np.ndarray:
        return (areas[:, None] >= smallest) & (areas[:, None] <= largest)

    regions = ground_truth.kinds == Kind.REGION
    overall, *by_size = matcher.curves_by_setting(
        with_coverage(matcher.pairs, predictions, ground_truth, regions),
        _TEN_THRESHOLDS,
        counted=in_range(ground_truth.areas) & (ground_truth.kinds == Kind.OBJECT)[:, None],
        reusable=regions,
        false_if_unmatched=in_range(predictions.boxes[:, 2] * predictions.boxes[:, 3]),
    )
    result = _over_ten_thresholds(overall, _area_at_101_recalls)
    sizes = dict(zip(list(_COCO_AREAS)[1:], by_size, strict=True))
    for size, curves in sizes.items():
        of_size = _over_ten_thresholds(curves, _area_at_101_recalls)
        result.summary[f"mAP_{size}"] = of_size.summary["mAP50-95"]
    result.summary["mAR"] = _mean_recall(overall)
    for size, curves in sizes.items():
        result.summary[f"mAR_{size}"] = _mean_recall(curves)
    return result


def _dota(matcher: Matcher) -> _Result:
    """Xia et al. 2018, "DOTA", task 1: PASCAL VOC 2007's AP with the IoU of polygons."""

    def polygon_iou(pairs: Pairs) -> np.ndarray:
        predicted = matcher.predictions[pairs.predictions].outlines()
        return quadrilateral_iou(predicted, matcher.ground_truth.corners[pairs.ground_truths])

    pairs = matcher.measured(polygon_iou, np.ones(len(matcher.pairs.overlaps), bool))
    # A prediction gets one try, at the box that it overlaps most, and must exceed one half.
    pairs = pairs.where(np.lexsort((pairs.ground_truths, -pairs.overlaps, pairs.predictions)))
    pairs = pairs.where((ranks_within(pairs.predictions) == 0) & (pairs.overlaps > 0.5))
    counted = matcher.ground_truth.kinds == Kind.OBJECT
    curves = matcher.curves(pairs, _ONE_HALF, counted, reusable=~counted)
    eleven_recalls = np.arange(0, 1.1, 0.1)  # with the rounding that the published code has
    by_class = {
        label: {"AP50": curve.precision_at(eleven_recalls).mean()}
        for label, (curve,) in curves.items()
    }
    mean = _mean_in_percent(figures["AP50"] for figures in by_class.values())
    return _Result({"mAP50": mean}, curves, by_class)


def _probiou(matcher: Matcher) -> _Result:
    """Ultralytics 8.4's rotated mAP, which matches by ProbIoU (Llerena et al. 2021)."""
    ground_truth, predictions = matcher.ground_truth, matcher.predictions
    # Difficult boxes count, as Ultralytics has no such flag.
    regions = ground_truth.kinds == Kind.REGION

    def probiou(pairs: Pairs) -> np.ndarray:
        labelled = torch.from_numpy(ground_truth.boxes[pairs.ground_truths])
        predicted = torch.from_numpy(predictions.boxes[pairs.predictions])
        return boxes.probiou(labelled, predicted).numpy()

    pairs = matcher.measured(probiou, ~regions[matcher.pairs.ground_truths])
    pairs = with_coverage(pairs, predictions, ground_truth, regions)
    curves = matcher.curves(pairs, _TEN_THRESHOLDS, counted=~regions, reusable=regions)
    return _over_ten_thresholds(curves, Curve.interpolated_area)


def _time_of_day(frame_name: str) -> str | None:
    number = re.search(r"set(\d\d)", frame_name.lower())
    if number is None:
        return None
    return "day" if int(number[1]) in _KAIST_DAY_SETS else "night"


def _kaist(matcher: Matcher) -> _Result:
    """The "reasonable" setting of Hwang et al. 2015, "Multispectral Pedestrian Detection"."""
    ground_truth, predictions = matcher.ground_truth, matcher.predictions
    if len(ground_truth.names) != 1:
        raise InputError(
            f"the kaist protocol scores one class, not {', '.join(ground_truth.names)}"
        )
    left, top = ground_truth.corners.min(1).T
    right, bottom = ground_truth.corners.max(1).T
    counted = (ground_truth.kinds == Kind.OBJECT) & (ground_truth.occlusions <= 1)
    counted &= (bottom - top >= 55) & (left >= 5) & (right <= 635) & (top >= 5) & (bottom <= 507)
    times = [_time_of_day(frame.name) for frame in ground_truth.frames]
    in_setting = np.array([(True, time == "day", time == "night") for time in times])

    by_time = matcher.curves_by_setting(
        with_coverage(matcher.pairs, predictions, ground_truth, ~counted),
        _ONE_HALF,
        counted=counted[:, None] & in_setting[ground_truth.images],
        reusable=~counted,
        false_if_unmatched=in_setting[predictions.images],
    )
    miss_rate: dict[str, float | None] = dict.fromkeys(("all", "day", "night"))
    miss_rate_curves = {}
    for time, curves, images in zip(list(miss_rate), by_time, in_setting.sum(0), strict=True):
        for (curve,) in curves.values():
            miss_rate[time] = 100 * curve.log_average_miss_rate(images)
            miss_rate_curves[time] = curve.miss_rate_at(FALSE_POSITIVES_PER_IMAGE, images)
    by_class = {
        label: {"AP50": _area_at_101_recalls(curve)} for label, (curve,) in by_time[0].items()
    }
    return _Result({"miss_rate": miss_rate}, by_time[0], by_class, miss_rate_curves)


PROTOCOLS = {"coco": _coco, "dota": _dota, "probiou": _probiou, "kaist": _kaist}


def check_protocol(protocol: str) -> None:
    """Refuse a name that is not in ``PROTOCOLS``."""
    if protocol not in PROTOCOLS:
        raise InputError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")


def detection_limit(protocol: str, max_detections: int | None) -> int | None:
    """How many detections of a class in an image are scored. By default only ``coco`` limits it."""
    return max_detections or (_COCO_LIMIT if protocol == "coco" else None)


def score(
    ground_truth: GroundTruth,
    predictions: PredictionTable,
    protocol: str = "coco",
    max_detections: int | None = None,
    already_cut: int = 0,
) -> Scores:
    """Score by a protocol. ``already_cut`` predictions were dropped for its limit beforehand."""
    check_protocol(protocol)
    if not ground_truth.rotated:
        predictions = predictions.upright()
    limit = detection_limit(protocol, max_detections)
    matcher = Matcher.of(ground_truth, predictions, limit)
    result = PROTOCOLS[protocol](matcher)

    classes: dict[str, dict[str, float | None]] = {}
    precision_curves, f1_curves = {}, {}
    for label, class_curves in result.curves.items():
        name, curve = ground_truth.names[label], class_curves[0]
        precision, recall, confidence = curve.best_f1()
        figures = {"precision": precision, "recall": recall} | result.average_precisions[label]
        percentages = {key: 100 * float(value) for key, value in figures.items()}
        classes[name] = {"objects": curve.objects, **percentages, "confidence": confidence}
        precision_curves[name], f1_curves[name] = curve.precision_at(RECALLS), curve.f1
    notes = []
    if cut := already_cut + len(predictions) - len(matcher.predictions):
        notes.append(
            f"{cut} detections were beyond the limit of {limit} for a class in an image, and were"
            " not scored; raise it with --max-detections"
        )
    return Scores(
        protocol=protocol,
        images=len(ground_truth.frames),
        summary=result.summary,
        classes=classes,
        notes=notes,
        curves=precision_curves,
        confidences=matcher.confidences,
        f1_curves=f1_curves,
        miss_rate_curves=result.miss_rate_curves,
    )
