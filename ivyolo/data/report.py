"""What a data set holds, and what is wrong with it."""

import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ivyolo._support.files import AnyPath, new_folder, require_unused, write_json
from ivyolo._support.prefetch import prefetch
from ivyolo._support.progress import progress_bar
from ivyolo._support.text import table
from ivyolo.data.dataset import PairedDataset, Skipped
from ivyolo.data.opening import Collection
from ivyolo.errors import BrokenImageError
from ivyolo.imaging import drawing
from ivyolo.imaging.images import size_of, write_image

_DRAWN = 6  # pairs from each split
_MOST_LISTED = 50


class _Seen(NamedTuple):
    path: str
    digest: bytes
    size: tuple[int, int]
    labels: np.ndarray  # -1 for an ignored box
    sides: np.ndarray  # the square root of each box's area


def check_data(data: AnyPath, out: AnyPath | None = None, homography: Any = None) -> dict[str, Any]:
    """Read every pair. Returns the report, which is also in ``out`` beside a sheet of pictures."""
    if out is not None:
        require_unused(out)
    collection = Collection(data, homography)
    datasets = {name: collection.split(name) for name in collection.splits}
    splits, pictures = {}, []
    skipped = [item for dataset in datasets.values() for item in dataset.skipped]
    places: dict[bytes, dict[str, str]] = defaultdict(dict)
    for name, dataset in datasets.items():
        seen = _read_all(name, dataset, skipped)
        splits[name] = _summary(dataset, seen)
        for frame in seen:
            places[frame.digest][name] = frame.path
        for sample in dataset.examples(_DRAWN):
            labels = sample.labels.where(~sample.ignore, -1)
            boxes = drawing.Overlay(sample.boxes, labels, dataset.names)
            pictures.append(drawing.side_by_side(sample.visible, sample.infrared, boxes))

    folder = new_folder("check-data") if out is None else Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    write_image(folder / "sheet.jpg", drawing.sheet(pictures))
    report = {
        "splits": splits,
        "skipped": [{"reason": kind, "what": detail} for kind, detail in dict.fromkeys(skipped)],
        "in_two_splits": [paths for paths in places.values() if len(paths) > 1],
        "sheet": str(folder / "sheet.jpg"),
    }
    write_json(folder / "report.json", report)
    return report


def _read_all(split: str, dataset: PairedDataset, skipped: list[Skipped]) -> list[_Seen]:
    def read(index: int) -> _Seen | Skipped:
        try:
            sample = dataset[index]
        except BrokenImageError as error:
            return Skipped("broken image", str(error))
        # By its pixels, so that a copy is found under any name, and a reused name is no alarm.
        digest = hashlib.sha256(sample.visible.data)
        digest.update(sample.infrared.data)
        labels = sample.labels.where(~sample.ignore, -1).numpy()
        sides = sample.boxes[:, 2:4].prod(1).sqrt().numpy()
        path = str(dataset.frames[index].visible)
        return _Seen(path, digest.digest(), size_of(sample.visible), labels, sides)

    seen: list[_Seen] = []
    with progress_bar(f"Reading {split}", len(dataset)) as advance:
        for item in prefetch(read, range(len(dataset)), depth=32):
            (skipped if isinstance(item, Skipped) else seen).append(item)  # type: ignore[arg-type]
            advance()
    return seen


def _summary(dataset: PairedDataset, seen: list[_Seen]) -> dict[str, Any]:
    labels = np.concatenate([np.empty(0), *(frame.labels for frame in seen)])
    sides = np.concatenate([np.empty(0), *(frame.sides for frame in seen)])
    classes = {}
    for label, name in enumerate(dataset.names):
        own = sides[labels == label]
        spread = np.quantile(own, (0, 0.5, 1)).round(1).tolist() if len(own) else [None] * 3
        sizes = dict(zip(("smallest", "median", "largest"), spread, strict=True))
        classes[name] = {"boxes": len(own), **sizes}
    return {
        "origin": dataset.origin,
        "pairs": len(seen),
        "without_objects": sum(not (frame.labels >= 0).any() for frame in seen),
        "image_sizes": [f"{w}x{h}" for w, h in sorted({frame.size for frame in seen})],
        "rotated": dataset.rotated,
        "ignored_boxes": int((labels < 0).sum()),
        "classes": classes,
    }


def as_text(report: dict[str, Any]) -> str:
    lines = []
    for name, split in report["splits"].items():
        sizes, kind = split["image_sizes"], "rotated" if split["rotated"] else "upright"
        rows = ([label, *own.values()] for label, own in split["classes"].items())
        lines += [
            f"{name}: {split['pairs']} pairs ({split['origin']}), {split['without_objects']}"
            " without objects, in"
            f" {', '.join(sizes) if len(sizes) <= 3 else f'{len(sizes)} sizes'}",
            f"{kind} boxes, {split['ignored_boxes']} ignored; a box's size is the root of its area",
            table([["class", "boxes", "smallest", "median", "largest"], *rows]),
            "",
        ]
    groups = defaultdict(list)
    for item in report["skipped"]:
        groups[f"Left out, {item['reason']}"].append(item["what"])
    for paths in report["in_two_splits"]:
        groups["In two splits"].append(
            ", ".join(f"{path} ({split})" for split, path in paths.items())
        )
    for title, items in groups.items():
        lines += [f"{title}: {len(items)}", *(f"  {item}" for item in items[:_MOST_LISTED])]
        lines += ["  and more, in report.json"] * (len(items) > _MOST_LISTED)
    if not groups:
        lines.append("Nothing was left out, and no frame is in two splits.")
    return "\n".join([*lines, f"Both views with their labels: {report['sheet']}"])
