"""The ways in which a result file's references may point at a data set's images and classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from ivyolo._support.files import safe_file_name
from ivyolo.data.dataset import Frame, PairedDataset, class_key
from ivyolo.data.formats.results.parsing import Reference, ResultFile
from ivyolo.data.frame_finder import FrameFinder
from ivyolo.data.tables import has_coco_ids, order_by_id
from ivyolo.errors import InputError

UNKNOWN, UNUSED = -1, -2  # the data set lacks it, or has it and leaves it out


class Numbering(NamedTuple):
    """One way to read a column of references."""

    meaning: str  # in words, for a note
    positions: np.ndarray  # for each distinct reference, its position in the data set

    @property
    def unknown(self) -> int:
        """How many references it cannot place."""
        return int((self.positions == UNKNOWN).sum())


def _numbering(
    meaning: str, references: Sequence[Reference], look_up: Callable[[Reference], int]
) -> Numbering:
    return Numbering(meaning, np.array([look_up(item) for item in references], np.int64))


def _with_alternatives(first: Numbering, others: Sequence[Numbering]) -> list[Numbering]:
    """``first``, and those of the others that know every reference and read differently."""
    numberings = [first]
    for other in others:
        if not other.unknown and all((other.positions != n.positions).any() for n in numberings):
            numberings.append(other)
    return numberings


def _frame_finder(frames: Sequence[Frame]) -> Callable[[str], int]:
    exact = {frame.name: position for position, frame in enumerate(frames)}
    finder = FrameFinder([frame.pair for frame in frames])
    # Ultralytics and spreadsheets drop a numeric name's leading zeros.
    by_value: dict[str, int] = {}
    for name, position in exact.items():
        if name.isdecimal():
            digits = name.lstrip("0")
            by_value[digits] = UNKNOWN if digits in by_value else position

    def find(text: str) -> int:
        for name in (unquote(text), text):
            if name in exact:
                return exact[name]
            if (position := finder.find(name.replace("\\", "/"))) is not None:
                return position
        return by_value.get(text.lstrip("0"), UNKNOWN) if text.isdecimal() else UNKNOWN

    return find


def image_numberings(file: ResultFile, dataset: PairedDataset) -> list[Numbering]:
    """The ways to read the file's images, the most likely first."""
    references, frames = file.images.distinct(), dataset.frames
    if file.format == "kaist":
        in_order = dict(enumerate(order_by_id(frames).tolist(), 1))
        return [_by_number("positions from 1", references, in_order)]
    find = _frame_finder(frames)
    by_name = _numbering("the images' names", references, lambda item: find(str(item)))
    if file.format != "coco" or not has_coco_ids(frames):
        return [by_name]
    ids = {frame.annotation.image_id: position for position, frame in enumerate(frames)}
    by_id = _by_number("the label file's ids", references, ids)
    if any(item.name is not None for item in references):
        return [min(by_name, by_id, key=lambda option: option.unknown)]
    # Text, where the label file has integers, is more likely a name.
    same_type = {type(item.number) for item in references} <= set(map(type, ids))
    options = [by_id, by_name] if same_type else [by_name, by_id]
    return _with_alternatives(min(options, key=lambda option: option.unknown), options)


def _by_number(meaning: str, references: Sequence[Reference], known: Mapping) -> Numbering:
    by_text = {str(number): position for number, position in known.items()}
    return _numbering(meaning, references, lambda item: by_text.get(str(item.number), UNKNOWN))


def class_positions(names: Sequence[str], dataset: PairedDataset) -> np.ndarray:
    """For each of a detector's class names, the data set's class of that name, or ``UNKNOWN``."""
    known = {class_key(name): position for position, name in enumerate(dataset.names)}
    # A long name is cut short in the name of a DOTA file.
    as_files = {class_key(unquote(safe_file_name(n))): p for p, n in enumerate(dataset.names)}
    misspelt = {key: known[name] for key, name in dataset.aliases.items() if name in known}
    positions = misspelt | as_files | known
    return np.array([positions.get(class_key(name), UNKNOWN) for name in names], np.int64)


def class_numberings(file: ResultFile, dataset: PairedDataset) -> list[Numbering]:
    """The ways to read the file's classes, the most likely first. A name needs no numbering."""
    if file.format == "kaist" and len(dataset.names) != 1:
        raise InputError(
            f"{file.path}: read as KAIST's results, which name no class, but the data set has"
            f" {len(dataset.names)} classes"
        )
    references = file.classes.distinct()
    named = np.array([item.name is not None for item in references], bool)
    by_name = class_positions([item.name or "" for item in references], dataset)

    def numbering(meaning: str, known: Mapping) -> Numbering:
        by_number = _by_number(meaning, references, known).positions
        return Numbering(meaning, np.where(named, by_name, by_number))

    stated = {n: UNUSED if p < 0 else p for n, p in (dataset.category_ids or {}).items()}
    in_order = list(range(len(dataset.names)))
    coco_labels = has_coco_ids(dataset.frames) and file.format == "coco"
    if stated and not has_coco_ids(dataset.frames):  # YOLO's numbers, with a class left out
        in_order = list(stated.values())
    counted = [numbering(f"counting from {n}", dict(enumerate(in_order, n))) for n in (0, 1)]
    if coco_labels:
        return _with_alternatives(numbering("the label file's ids", stated), counted)
    return _with_alternatives(min(counted, key=lambda option: option.unknown), counted)
