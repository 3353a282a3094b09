"""What a data set holds, and what is wrong with it."""

import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ivyolo._support.files import AnyPath, new_folder, require_unused, write_bytes, write_json
from ivyolo._support.prefetch import prefetch
from ivyolo._support.progress import progress_bar
from ivyolo._support.text import table
from ivyolo.data.collection import Collection
from ivyolo.data.dataset import PairedDataset, Sample, Skipped
from ivyolo.errors import BrokenImageError
from ivyolo.imaging import drawing
from ivyolo.imaging.images import Size, size_of, write_image

_DRAWN = 6  # pairs from each split
_MOST_LISTED = 50


class _FrameFacts(NamedTuple):
    path: str
    digest: bytes  # of its pixels, so that a copy is found under any name
    size: Size
    labels: np.ndarray  # -1 for an ignored box
    sides: np.ndarray  # the square root of each box's area


def check_data(collection: Collection, out: AnyPath | None = None) -> dict[str, Any]:
    """Read every pair, and return the report.

    The folder ``out`` gets it too, with the description and a sheet of pairs with their labels.
    """
    if out is not None:
        require_unused(out)
    datasets = {name: collection.split(name) for name in collection.splits}
    skipped = [item for dataset in datasets.values() for item in dataset.skipped]
    skipped += collection.leftovers()
    splits, pictures, titles = {}, [], []
    paths_by_digest: dict[bytes, dict[str, str]] = defaultdict(dict)
    for name, dataset in datasets.items():
        facts = _read_all(name, dataset, skipped)
        splits[name] = _summary(dataset, facts)
        for frame in facts:
            paths_by_digest[frame.digest][name] = frame.path
        files = {frame.name: frame.paths.values() for frame in dataset.frames}
        for sample in dataset.examples(_DRAWN):
            pictures.append(_picture(sample, dataset.names))
            titles.append(f"{name}: {', '.join(Path(path).name for path in files[sample.name])}")

    folder = new_folder("check-data") if out is None else Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    write_image(folder / "sheet.jpg", drawing.sheet(pictures, titles=titles))
    write_bytes(folder / "data.yaml", collection.to_yaml().encode())
    report = {
        "description": collection.to_yaml(),
        "description_file": str(folder / "data.yaml"),
        "not_used": collection.unused,
        "adjusted": list(dict.fromkeys(n for dataset in datasets.values() for n in dataset.notes)),
        "splits": splits,
        "skipped": [{"reason": kind, "what": detail} for kind, detail in dict.fromkeys(skipped)],
        "in_two_splits": [paths for paths in paths_by_digest.values() if len(paths) > 1],
        "sheet": str(folder / "sheet.jpg"),
    }
    write_json(folder / "report.json", report)
    return report


def _picture(sample: Sample, names: list[str]) -> np.ndarray:
    overlay = drawing.Overlay(sample.boxes, sample.labels.where(~sample.ignore, -1), names)
    return drawing.side_by_side(sample.visible, sample.infrared, overlay)


def _read_all(split: str, dataset: PairedDataset, skipped: list[Skipped]) -> list[_FrameFacts]:
    def read(index: int) -> _FrameFacts | Skipped:
        try:
            sample = dataset[index]
        except BrokenImageError as error:
            return Skipped("broken image", str(error))
        images = [image for image in (sample.visible, sample.infrared) if image is not None]
        digest = hashlib.sha256()
        for image in images:
            digest.update(image.data)
        return _FrameFacts(
            path=dataset.frames[index].path,
            digest=digest.digest(),
            size=size_of(images[0]),
            labels=sample.labels.where(~sample.ignore, -1).numpy(),
            sides=sample.boxes[:, 2:4].prod(1).sqrt().numpy(),
        )

    facts = []
    with progress_bar(f"Reading {split}", len(dataset)) as advance:
        for item in prefetch(read, range(len(dataset)), depth=32):
            if isinstance(item, Skipped):
                skipped.append(item)
            else:
                facts.append(item)
            advance()
    return facts


def _summary(dataset: PairedDataset, facts: list[_FrameFacts]) -> dict[str, Any]:
    labels = np.concatenate([np.empty(0), *(frame.labels for frame in facts)])
    sides = np.concatenate([np.empty(0), *(frame.sides for frame in facts)])
    classes = {}
    for label, name in enumerate(dataset.names):
        of_class = sides[labels == label]
        sizes = (
            np.quantile(of_class, (0, 0.5, 1)).round(1).tolist() if len(of_class) else [None] * 3
        )
        smallest, median, largest = sizes
        classes[name] = {
            "boxes": len(of_class),
            "smallest": smallest,
            "median": median,
            "largest": largest,
        }
    return {
        "origin": dataset.origin,
        "pairs": len(facts),
        "without_objects": sum(not (frame.labels >= 0).any() for frame in facts),
        "image_sizes": [f"{w}x{h}" for w, h in sorted({frame.size for frame in facts})],
        "cameras": dataset.cameras,
        "rotated": dataset.rotated,
        "ignored_boxes": int((labels < 0).sum()),
        "classes": classes,
    }


def as_text(report: dict[str, Any]) -> str:
    """The report for a terminal. It opens with the description, as one YAML document."""
    lines = [
        f"--- # How it was read. To change that, edit and open {report['description_file']}",
        report["description"] + "...",
        "",
    ]
    for name, split in report["splits"].items():
        lines += _split_as_text(name, split)
    groups: dict[str, list[str]] = defaultdict(list)
    for key, title in (("not_used", "Not used"), ("adjusted", "Adjusted")):
        for line in report[key]:
            groups[title].append(line)
    for item in report["skipped"]:
        groups[f"Left out, {item['reason']}"].append(item["what"])
    for paths in report["in_two_splits"]:
        places = [f"{path} ({split})" for split, path in paths.items()]
        groups["In two splits"].append(", ".join(places))
    for title, items in groups.items():
        lines += [f"{title}: {len(items)}", *(f"  {item}" for item in items[:_MOST_LISTED])]
        if len(items) > _MOST_LISTED:
            lines.append("  and more, in report.json")
    if not groups:
        lines.append("Nothing was left out, and no frame is in two splits.")
    return "\n".join([*lines, f"Some frames with their labels: {report['sheet']}"])


def _split_as_text(name: str, split: dict[str, Any]) -> list[str]:
    sizes = split["image_sizes"]
    size_text = ", ".join(sizes) if len(sizes) <= 3 else f"{len(sizes)} sizes"
    unit = "pairs" if split["cameras"] == "both" else "images"
    kind = "rotated" if split["rotated"] else "upright"
    rows = [[label, *figures.values()] for label, figures in split["classes"].items()]
    return [
        f"{name}: {split['pairs']} {unit} ({split['origin']}), {split['without_objects']} without"
        f" objects, in {size_text}",
        f"{kind} boxes, {split['ignored_boxes']} ignored; sizes are the square root of the area",
        table([["class", "boxes", "smallest", "median", "largest"], *rows]),
        "",
    ]
