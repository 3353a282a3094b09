"""The four ways of scoring. They differ in the overlap, in what counts, and in the final figure."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ivyolo import boxes
from ivyolo.data.formats.annotation import Kind
from ivyolo.data.tables import GroundTruth, PredictionTable
from ivyolo.errors import InputError
from ivyolo.evaluation.curves import RECALLS, Curve, curves_of
from ivyolo.evaluation.matching import Matches, match, ranks_within
from ivyolo.evaluation.overlaps import Pairs, quadrilateral_iou, touching, with_cover
from ivyolo.evaluation.scores import Scores

_TEN_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_HALF = np.array([0.5])
_SIZES = {"": (0, 1e10), "_small": (0, 32**2), "_medium": (32**2, 96**2), "_large": (96**2, 1e10)}
_COCO_LIMIT = 100
_KAIST_DAY_SETS = (0, 1, 2, 6, 7, 8)

ByClass = dict[int, list[Curve]]  # a curve for each threshold
Result = tuple[dict[str, Any], ByClass, dict[int, dict[str, float]]]  # summary, curves, APs


@dataclass(frozen=True)
class Matcher:
    """Detections by image, class and falling score, beside the labels that they touch."""

    truth: GroundTruth
    found: PredictionTable
    groups: np.ndarray
    pairs: Pairs
    ranked: list[np.ndarray]  # each class's detections by falling score

    @classmethod
    def of(cls, truth: GroundTruth, found: PredictionTable, limit: int | None) -> "Matcher":
        classes = len(truth.names)
        found = found[_by_group_and_score(found.images * classes + found.labels, found.scores)]
        if limit is not None:
            found = found[ranks_within(found.images * classes + found.labels) < limit]
        # As in pycocotools, equal scores rank by their images' ids.
        ids = [frame.annotation.image_id for frame in truth.frames]
        sortable = len(set(map(type, ids))) == 1 and None not in ids
        by_id = np.argsort(np.array(ids)) if sortable else np.arange(len(ids))
        order = np.argsort(np.argsort(by_id)[found.images], kind="stable")
        order = order[_by_group_and_score(found.labels[order], found.scores[order])]
        ranked = np.split(order, np.cumsum(np.bincount(found.labels, minlength=classes))[:-1])
        groups = found.images * classes + found.labels
        return cls(truth, found, groups, touching(found, truth), ranked)

    def measured(self, measure: Callable[[Pairs], np.ndarray], rows: np.ndarray) -> Pairs:
        """The pairs, with ``measure`` as the overlap in ``rows``."""
        overlaps = self.pairs.overlaps.copy()
        for part in np.array_split(np.flatnonzero(rows), rows.sum() // (1 << 14) + 1):
            overlaps[part] = measure(self.pairs.where(part))
        return self.pairs._replace(overlaps=overlaps)

    def curves(
        self, matches: Matches, counted: np.ndarray, blamed: np.ndarray
    ) -> Iterator[ByClass]:
        """``counted`` is ``[labels, settings]``, and ``blamed`` ``[detections, settings]``."""
        rows = np.full(len(self.found), -1)
        rows[matches.detections] = np.arange(len(matches.detections))
        lists = []
        for order in self.ranked:
            places = np.flatnonzero(rows[order] >= 0)
            taken = matches.truths[rows[order[places]]]
            lists.append((self.found.scores[order], blamed[order], places, taken))
        for setting, counts in enumerate(counted.T):
            objects = np.bincount(self.truth.labels[counts], minlength=len(lists)).tolist()
            yield {
                label: curves_of(
                    scores, blame[:, setting], places, taken[:, setting], counts, total
                )
                for label, ((scores, blame, places, taken), total) in enumerate(
                    zip(lists, objects, strict=True)
                )
                if total
            }

    def plain_curves(
        self, pairs: Pairs, thresholds: np.ndarray, counted: np.ndarray, reusable: np.ndarray
    ) -> ByClass:
        matches = match(pairs, self.groups, thresholds, counted[:, None], reusable)
        return next(self.curves(matches, counted[:, None], np.ones((len(self.found), 1), bool)))


def _by_group_and_score(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A stable order. Torch sorts integers by radix, which is several times numpy's speed."""
    bits = torch.from_numpy(-scores + 0.0).view(torch.int64)
    order = torch.where(bits < 0, bits ^ torch.iinfo(torch.int64).max, bits).argsort(stable=True)
    return order[torch.from_numpy(groups)[order].argsort(stable=True)].numpy()


def _percent(values: Iterable[float]) -> float | None:
    values = list(values)
    return 100 * float(np.mean(values)) if values else None


def _over_thresholds(curves: ByClass, area: Callable[[Curve], float]) -> Result:
    tables = {label: [area(curve) for curve in own] for label, own in curves.items()}
    by_class = {
        label: {"AP50": table[0], "AP75": table[5], "AP50-95": float(np.mean(table))}
        for label, table in tables.items()
    }
    names = ("AP50", "AP50-95", "AP75")
    return {f"m{n}": _percent(aps[n] for aps in by_class.values()) for n in names}, curves, by_class


def _coco(matcher: Matcher) -> Result:
    truth, found = matcher.truth, matcher.found
    low, high = np.array(list(_SIZES.values())).T
    areas = (found.boxes[:, 2] * found.boxes[:, 3])[:, None]
    counted = (truth.areas[:, None] >= low) & (truth.areas[:, None] <= high)
    counted &= (truth.kinds == Kind.OBJECT)[:, None]
    regions = truth.kinds == Kind.REGION
    pairs = with_cover(matcher.pairs, found, truth, regions)
    matches = match(pairs, matcher.groups, _TEN_THRESHOLDS, counted, regions)
    by_size = list(matcher.curves(matches, counted, (areas >= low) & (areas <= high)))

    results = [_over_thresholds(own, lambda c: c.precision_at(RECALLS).mean()) for own in by_size]
    summary = dict(results[0][0])
    for size, (own, _, _) in list(zip(_SIZES, results, strict=True))[1:]:
        summary[f"mAP{size}"] = own["mAP50-95"]
    for size, own_curves in zip(_SIZES, by_size, strict=True):
        recalls = (len(c.scores) / c.objects for curves in own_curves.values() for c in curves)
        summary[f"mAR{size}"] = _percent(recalls)
    return summary, *results[0][1:]


def _dota(matcher: Matcher) -> Result:
    truth, found = matcher.truth, matcher.found
    pairs = matcher.measured(
        lambda p: quadrilateral_iou(found[p.detections].outlines(), truth.corners[p.truths]),
        np.ones(len(matcher.pairs.overlaps), bool),
    )
    # A detection gets one try, at the label that it overlaps most, and must exceed one half.
    pairs = pairs.where(np.lexsort((pairs.truths, -pairs.overlaps, pairs.detections)))
    pairs = pairs.where((ranks_within(pairs.detections) == 0) & (pairs.overlaps > 0.5))
    counted = truth.kinds == Kind.OBJECT
    curves = matcher.plain_curves(pairs, _HALF, counted, ~counted)
    eleven = np.arange(0, 1.1, 0.1)  # with the rounding that the published code has
    by_class = {
        label: {"AP50": own[0].precision_at(eleven).mean()} for label, own in curves.items()
    }
    return {"mAP50": _percent(aps["AP50"] for aps in by_class.values())}, curves, by_class


def _probiou(matcher: Matcher) -> Result:
    truth, found = matcher.truth, matcher.found
    regions = truth.kinds == Kind.REGION  # difficult boxes count, as Ultralytics has no such flag

    def measure(pairs: Pairs) -> np.ndarray:
        labelled, detected = truth.boxes[pairs.truths], found.boxes[pairs.detections]
        return boxes.probiou(torch.from_numpy(labelled), torch.from_numpy(detected)).numpy()

    pairs = with_cover(
        matcher.measured(measure, ~regions[matcher.pairs.truths]), found, truth, regions
    )
    curves = matcher.plain_curves(pairs, _TEN_THRESHOLDS, ~regions, regions)
    return _over_thresholds(curves, Curve.interpolated_area)


def _kaist(matcher: Matcher) -> Result:
    truth, found = matcher.truth, matcher.found
    if len(truth.names) != 1:
        raise InputError(f"the kaist protocol scores one class, not {', '.join(truth.names)}")
    (left, top), (right, bottom) = truth.corners.min(1).T, truth.corners.max(1).T
    counted = (truth.kinds == Kind.OBJECT) & (bottom - top >= 55) & (truth.occlusions <= 1)
    counted &= (left >= 5) & (right <= 635) & (top >= 5) & (bottom <= 507)
    sets = [re.search(r"set(\d\d)", frame.name.lower()) for frame in truth.frames]
    known = np.array([bool(found_set) for found_set in sets])
    day = np.array([s is not None and int(s[1]) in _KAIST_DAY_SETS for s in sets])
    subsets = np.stack((np.ones_like(day), day, known & ~day), axis=1)

    pairs = with_cover(matcher.pairs, found, truth, ~counted)
    counted_by_time = counted[:, None] & subsets[truth.images]
    matches = match(pairs, matcher.groups, _HALF, counted_by_time, ~counted)
    by_time = list(matcher.curves(matches, counted_by_time, subsets[found.images]))
    miss_rate = {
        time: _percent(own[0].log_average_miss_rate(images) for own in curves.values())
        for time, curves, images in zip(
            ("all", "day", "night"), by_time, subsets.sum(0), strict=True
        )
    }
    by_class = {k: {"AP50": own[0].precision_at(RECALLS).mean()} for k, own in by_time[0].items()}
    return {"miss_rate": miss_rate}, by_time[0], by_class


PROTOCOLS = {"coco": _coco, "dota": _dota, "probiou": _probiou, "kaist": _kaist}


def check_protocol(protocol: str) -> None:
    if protocol not in PROTOCOLS:
        raise InputError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")


def score(
    truth: GroundTruth,
    found: PredictionTable,
    protocol: str = "coco",
    max_detections: int | None = None,
) -> Scores:
    """``max_detections`` limits each class in each image. By default only ``coco`` does, to 100."""
    check_protocol(protocol)
    if not truth.rotated and found.boxes[:, 4].any():
        upright = boxes.enclose(torch.from_numpy(found.outlines()), rotated=False).numpy()
        found = replace(found, boxes=upright, corners=None)
    limit = max_detections or (_COCO_LIMIT if protocol == "coco" else None)
    matcher = Matcher.of(truth, found, limit)
    summary, curves, aps = PROTOCOLS[protocol](matcher)

    classes: dict[str, dict[str, float | None]] = {}
    for label, (curve, *_) in curves.items():
        precision, recall, confidence = curve.best_balance()
        figures = {"precision": precision, "recall": recall} | aps[label]
        percentages = {name: 100 * float(value) for name, value in figures.items()}
        classes[truth.names[label]] = {
            "objects": curve.objects,
            **percentages,
            "confidence": confidence,
        }
    notes = []
    if cut := len(found) - len(matcher.found):
        notes.append(
            f"{cut} detections were beyond the limit of {limit} for a class in an image, and were"
            " not scored; raise it with --max-detections"
        )
    drawn = {truth.names[label]: own[0].precision_at(RECALLS) for label, own in curves.items()}
    return Scores(protocol, len(truth.frames), summary, classes, notes, drawn)
