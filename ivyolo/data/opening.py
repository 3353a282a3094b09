"""The ways into a data set: a split, its labels alone, or its pairs of images alone."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ivyolo._support.files import AnyPath
from ivyolo.data.catalogue import Catalogue, Entry, Listing
from ivyolo.data.classes import Classes, names_in
from ivyolo.data.collection import Collection, category_ids, has_rotated_boxes
from ivyolo.data.dataset import PairedDataset, report
from ivyolo.data.describing import describe
from ivyolo.data.description import Conventions
from ivyolo.data.folders import LABEL_WORDS, files_below, natural_order, subfolders
from ivyolo.data.formats.labels import WHOLE_SET, per_image_files, read_per_image, read_whole_set
from ivyolo.data.frames import FrameBuilder
from ivyolo.data.layouts import KAIST
from ivyolo.data.pairing import ImagePair, key_of, without_ending, without_suffix
from ivyolo.data.subsets import Subset
from ivyolo.errors import InputError
from ivyolo.imaging.images import SUFFIXES
from ivyolo.model.input_settings import Homography, ThermalLevels


def open_dataset(
    path: AnyPath,
    split: str = "val",
    *,
    homography: Any = None,
    cameras: str | None = None,
    thermal: ThermalLevels | Mapping[str, Any] | None = None,
    subset: Subset | None = None,
    trained_on: Mapping[str, Any] | None = None,
    default_homography: Homography | None = None,
) -> PairedDataset:
    """Open a split (train, val, test or all) of the data set in a folder or a YAML file.

    Labels are read now and pixels on indexing. ``val`` is ``test`` where there is only that, and
    is held out of the training frames where there is neither. What is left out is logged, and
    listed in ``skipped``.

    ``homography`` maps visible pixels to infrared ones. ``cameras`` is ``both``, ``visible`` or
    ``infrared``, and by default what the data has. ``thermal`` says how infrared values become
    levels. ``subset`` keeps the frames that ``PairedDataset.subset`` does.

    The last two come from weights that are to be scored: the frames that they were ``trained_on``
    are never held out for validation, and their homography serves where no other is given.
    """
    collection = Collection(
        path,
        homography,
        cameras=cameras,
        thermal=thermal,
        trained_on=trained_on,
        default_homography=default_homography,
    )
    dataset = collection.split(split)
    report(dataset.skipped)
    return dataset if subset is None else dataset.subset(subset)


def open_labels(
    path: AnyPath, split: str = "val", *, subset: Subset | None = None, **options: Any
) -> PairedDataset:
    """Like ``open_dataset``, but also takes labels alone: a COCO or CVAT file, or a folder."""
    path = Path(path)
    if not _holds_labels_alone(path):
        return open_dataset(path, split, subset=subset, **options)

    listing, is_kaist = _list_folder(path) if path.is_dir() else _list_file(path)
    if not listing.entries:
        raise InputError(f"{path}: holds no labels")
    files = [entry.rows for entry in listing.entries]
    rules = KAIST if is_kaist else Conventions(names=listing.names or names_in(files))
    names = rules.names or []
    builder = FrameBuilder(rules, Classes(names, rules, path.name), has_rotated_boxes(files))
    dataset = PairedDataset(
        frames=builder.build(listing.entries),
        names=builder.classes.names,
        rotated=builder.rotated,
        origin="labels alone",
        skipped=builder.skipped,
        category_ids=category_ids(builder.classes, [listing], names),
    )
    report(dataset.skipped)
    return dataset if subset is None else dataset.subset(subset)


def _holds_labels_alone(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in WHOLE_SET.values()
    return not any(files_below(path, SUFFIXES)) and any(per_image_files(path, None))


def _list_file(path: Path) -> tuple[Listing, bool]:
    file = read_whole_set(path)
    entries = [
        Entry(ImagePair(without_suffix(n), None, None), rows, None) for n, rows in file.images
    ]
    return Listing(entries, names=file.names, category_ids=file.category_ids), file.is_kaist


def _list_folder(path: Path) -> tuple[Listing, bool]:
    folders = [folder for folder in subfolders(path) if folder.name.lower() in LABEL_WORDS]
    if len(folders) > 1:
        raise InputError(f"{path}: holds {' and '.join(f.name for f in folders)}; name one of them")
    files: dict[str, tuple[str, str]] = {}
    for file, name in per_image_files(folders[0] if folders else path, None):
        other, _ = files.setdefault(key_of(name), (file, without_ending(name)))
        if other != file:
            raise InputError(f"{other} and {file}: two sets of labels for one frame; remove one")
    entries = [
        Entry(ImagePair(name, None, None), read_per_image(file, None), None)
        for file, name in sorted(files.values(), key=lambda item: natural_order(item[1]))
    ]
    return Listing(entries), all(re.match(r"set\d\d", entry.pair.name) for entry in entries)


def image_pairs(path: AnyPath) -> list[ImagePair]:
    """Every pair of a data set that has both images. It needs no labels and no homography."""
    description = describe(Path(path), "both", find_labels=False)
    catalogue = Catalogue(description)
    pairs = dict.fromkeys(pair for s in description.sources() for pair in catalogue.pairs(s))
    complete = [pair for pair in pairs if pair.visible and pair.infrared]
    if not complete:
        raise InputError(f"{path}: no visible image is named like an infrared one")
    return complete
