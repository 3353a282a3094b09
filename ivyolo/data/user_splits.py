"""The splits that a data set's owner made, where each split does not have its own image folders.

They may be lists of frames, folders among the images, or a file or folder of labels for each.
"""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from ivyolo.data.description import UNSPLIT, Splits, SplitSource
from ivyolo.data.folders import (
    LABEL_WORDS,
    SPLITS,
    find,
    one_of,
    read_frame_list,
    split_of_folder,
    subfolders,
)
from ivyolo.data.frame_finder import FrameFinder
from ivyolo.data.image_folders import NAMED_PARTS
from ivyolo.data.label_places import LabelPlace, LabelSearch
from ivyolo.data.pairing import pair_folders
from ivyolo.imaging.images import SUFFIXES

_LIST_FOLDERS = ("", "ImageSets/Main/", "ImageSets/", "splits/", "split/", "lists/", "meta/")


def find_split_lists(root: Path) -> dict[str, Path]:
    """Lists such as ``train.txt``. VOC's ``trainval.txt`` counts where it is not divided."""
    files = defaultdict(list)
    for path in (path for folder in _LIST_FOLDERS for path in find(root, f"{folder}*.txt")):
        name = re.sub(r"^autosplit_|[-_]?(list|files)$", "", path.stem.lower())
        split = name if name == "trainval" else split_of_folder(name)
        if split and not _labels_an_image(path) and read_frame_list(path):
            files[split].append(path)
    if "train" not in files and "val" not in files:
        files["train"] = files["trainval"]

    lists = {}
    for split in SPLITS:
        distinct = {frozenset(_stems(path)): path for path in reversed(files[split])}
        if chosen := one_of(distinct.values(), root, f"the {split} frames", f"{split}_frames"):
            lists[split] = chosen
    return lists


def _labels_an_image(path: Path) -> bool:
    return any(path.with_suffix(case(s)).exists() for s in SUFFIXES for case in (str, str.upper))


def _stems(path: Path) -> Iterable[str]:
    return (Path(line).stem for _, line in read_frame_list(path))


def _split_folders(images: Path) -> dict[str, list[str]]:
    """By split, the patterns for the frames in folders such as ``train`` or ``site1/train``."""
    patterns: dict[str, list[str]] = defaultdict(list)
    folders = [images]
    for depth in range(NAMED_PARTS):
        folders = [child for folder in folders for child in subfolders(folder)]
        folders = [folder for folder in folders if folder.name.lower() not in LABEL_WORDS]
        for folder in folders:
            pattern = f"{'*/' if depth else ''}{glob.escape(folder.name)}/*"
            if (split := split_of_folder(folder.name)) and pattern not in patterns[split]:
                patterns[split].append(pattern)
        folders = [folder for folder in folders if not split_of_folder(folder.name)]
    return patterns if len(patterns) > 1 else {}


def _labels_by_split(search: LabelSearch, places: list[LabelPlace]) -> Mapping[str, LabelPlace]:
    """Such as ``labels/train`` and ``labels/val``, or ``train.json`` and ``val.json``."""
    if len(places) == 1 and places[0].path.is_dir():
        places = [LabelPlace(folder, places[0].camera) for folder in subfolders(places[0].path)]
        splits = [split_of_folder(place.path.name) for place in places]
    else:
        splits = [search.split_of(p.path) if p.path.is_file() else None for p in places]
    if None in splits or len(set(splits)) < 2:
        return {}
    labels = {}
    for split in SPLITS:
        own = [place for place, other in zip(places, splits, strict=True) if other == split]
        if one_of((p.path for p in own), search.root, f"the {split} labels", f"{split}_labels"):
            labels[split] = own[0]
    return labels


def _labelled(source: SplitSource, places: list[LabelPlace], split: str) -> SplitSource:
    key = "labels" if split == UNSPLIT else f"{split}_labels"
    if one_of((place.path for place in places), source.images, "its labels", key):
        return replace(
            source, labels=places[0].path, labels_from=source.labels_from or places[0].camera
        )
    return source


def _candidates(search: LabelSearch, source: SplitSource, split: str) -> list[LabelPlace]:
    if source.labels:
        return [LabelPlace(source.labels, source.labels_from)]
    return search.candidates(source, split)


def _divided(search: LabelSearch, source: SplitSource) -> Splits:
    """The splits of images that have no folder for each."""
    lists = find_split_lists(search.root)
    frames = {split: [path] for split, path in lists.items()} or _split_folders(source.images)
    places = _candidates(search, source, UNSPLIT)
    labels = _labels_by_split(search, places)
    splits = {}
    for split in SPLITS:
        if split in frames or split in labels:
            # Frames that are chosen by a list or a pattern may have labels in any subfolder.
            whole_folder = split in frames and len(places) == 1
            own = [labels[split]] if split in labels and not whole_folder else places
            labelled = _labelled(source, own, split)
            choices: Iterable[Path | str | None] = frames.get(split, [None])
            splits[split] = [replace(labelled, frames=choice) for choice in choices]
    return splits or {UNSPLIT: [_labelled(source, places, UNSPLIT)]}


def complete(search: LabelSearch, splits: Splits) -> Splits:
    """Give each source its labels, and divide images that are not split as their owner did."""
    whole = splits.get(UNSPLIT, ())
    if len(whole) == 1 and whole[0].frames is None:
        return _divided(search, whole[0])
    return {
        split: [_labelled(s, _candidates(search, s, split), split) for s in sources]
        for split, sources in splits.items()
    }


def with_listed_validation(root: Path, splits: Splits) -> Splits:
    """Where there is no val folder, lists may divide the training folder into train and val."""
    if "val" in splits or len(splits.get("train", ())) != 1 or splits["train"][0].frames:
        return splits
    (source,) = splits["train"]
    lists = find_split_lists(root)
    if "train" not in lists or len(lists) == 1:
        return splits
    finder = FrameFinder(pair_folders(source.visible, source.infrared), root)
    divided = {
        split: [replace(source, frames=path)]
        for split, path in lists.items()
        if split not in splits.keys() - {"train"} and finder.listed_in(path)[0]
    }
    if len(divided) < 2:
        return splits
    merged = dict(splits) | divided
    return {split: merged[split] for split in SPLITS if split in merged}
