"""Opening a data set: pair its images, give each pair its labels, and pick the split."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ivyolo._support.files import AnyPath
from ivyolo.allocator import collector_paused
from ivyolo.data import pairing, settings
from ivyolo.data.classes import Classes, names_in
from ivyolo.data.dataset import Frame, PairedDataset, Skipped, report
from ivyolo.data.description import UNSPLIT, Conventions, Description, SplitSource
from ivyolo.data.discovery import LABEL_SUFFIXES
from ivyolo.data.folders import SPLIT_WORDS, files_below, find_first, natural_order
from ivyolo.data.formats import coco, text, voc
from ivyolo.data.formats.annotation import Rows
from ivyolo.data.layouts import KAIST
from ivyolo.data.splitting import FEWEST_TO_SPLIT, hold_out
from ivyolo.errors import InputError
from ivyolo.imaging.images import SUFFIXES, looks_readable
from ivyolo.imaging.registration import as_homography

log = logging.getLogger(__name__)


def open_dataset(path: AnyPath, split: str = "val", *, homography: Any = None) -> PairedDataset:
    """Open a split (train, val, test or all) of the data set in a folder or a YAML file.

    Labels are read now and pixels on indexing. ``val`` is ``test`` where there is only that, and
    is held out of the training frames where there is neither. What is left out is logged, and
    listed in ``skipped``. ``homography`` maps visible pixels to infrared ones.
    """
    dataset = Collection(path, homography).split(split)
    report(dataset.skipped)
    return dataset


@collector_paused()
def open_labels(path: AnyPath, split: str = "val", *, homography: Any = None) -> PairedDataset:
    """Like ``open_dataset``, but also takes labels alone: a COCO file or a folder of labels."""
    path = Path(path)
    if path.suffix.lower() == ".json":
        file = coco.read(path)
        entries = [
            _Entry(_stem(name), None, None, _given(rows), None) for name, rows in file.images
        ]
        conventions = (
            KAIST if file.is_kaist else Conventions(list(dict.fromkeys(file.categories.values())))
        )
        categories = file.categories
    elif path.is_dir() and not any(files_below(path, SUFFIXES)):
        folder = find_first(path, "labelTxt", "annotations", "labels") or path
        files = sorted(_label_files(folder, None).values(), key=lambda f: natural_order(f.name))
        parsed = [(name, _read_labels(file, None)) for name, file in files]
        entries = [_Entry(name, None, None, _given(rows), None) for name, rows in parsed]
        kaist = all(re.match(r"set\d\d", name) for name, _ in parsed)
        conventions, categories = (
            KAIST if kaist else Conventions(names_in(r for _, r in parsed)),
            {},
        )
    else:
        return open_dataset(path, split, homography=homography)
    if not entries:
        raise InputError(f"{path}: holds no labels")
    description = Description("labels alone", {}, conventions, names_from=path.name)
    dataset = _assemble(description, conventions.names or [], entries, [], categories)
    report(dataset.skipped)
    return dataset


class _Entry(NamedTuple):
    name: str
    visible: str | None
    infrared: str | None
    rows: Callable[[], Rows]
    labelled_camera: str | None


class Collection:
    """All the splits of a data set. Each is read when it is first asked for."""

    def __init__(self, path: AnyPath, homography: Any = None) -> None:
        self.path = Path(path)
        self.description = settings.describe(self.path)
        if homography is not None:
            self.description = replace(self.description, homography=as_homography(homography))
        self._categories: dict[str, str] = {}
        self._images = functools.cache(pairing.index_images)
        self._labels = functools.cache(self._index_labels)
        self._gathered = functools.cache(self._gather)

    @functools.cached_property
    def _stated(self) -> list[str]:
        """The splits that the data set itself has, and that hold frames."""
        splits = list(self.description.splits)
        if splits == [UNSPLIT] and (sequences := self.description.conventions.sequences):
            splits = [split for split in sequences if self._gathered(split)[0]] or splits
        return splits

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(("train", "val") if self._whole else self._stated))

    @property
    def _whole(self) -> str | None:
        """The split that must be divided, where there is none to validate on."""
        return self._stated[0] if self._stated in (["train"], [UNSPLIT]) else None

    @collector_paused()
    def split(self, name: str) -> PairedDataset:
        name = next((split for split, words in SPLIT_WORDS.items() if name.lower() in words), name)
        chosen, origin = [name], f"{name} split"
        if name == UNSPLIT:
            chosen = self._stated
        elif self._whole and name in ("train", "val"):
            chosen = [self._whole]
        elif name == "val" and name not in self._stated:
            chosen, origin = ["test"], "test split"
        if not set(chosen) <= set(self._stated):
            raise InputError(f"{self.path}: has no {name} split, only {' and '.join(self.splits)}")

        gathered = [self._gathered(split) for split in chosen]
        entries = list({e.visible: e for entries, _ in gathered for e in entries}.values())
        skipped = list(dict.fromkeys(chain.from_iterable(skipped for _, skipped in gathered)))
        if not entries:
            cause = f" ({skipped[0].kind}: {skipped[0].detail})" if skipped else ""
            raise InputError(f"{self.path}: the {origin} has no labelled pair of images{cause}")
        if self._whole and name != UNSPLIT:
            entries, origin = self._divide(entries, name)
        dataset = _assemble(self.description, self._names, entries, skipped, self._categories)
        return replace(dataset, origin=f"{self.description.title}, {origin}")

    def _divide(self, entries: list[_Entry], name: str) -> tuple[list[_Entry], str]:
        if len(entries) < FEWEST_TO_SPLIT:
            if name == "val":
                log.warning(
                    "%s: too few pairs to hold any out, so val is the same as train", self.path
                )
            return entries, "all pairs, too few to split"
        held, how = hold_out([entry.name for entry in entries])
        own = [entry for entry, out in zip(entries, held, strict=True) if out == (name == "val")]
        return own, f"{name} split made by holding out {how}"

    @functools.cached_property
    def _names(self) -> list[str]:
        if self.description.conventions.names:
            return list(self.description.conventions.names)
        entries = [entry for split in self._stated for entry in self._gathered(split)[0]]
        return list(dict.fromkeys(self._categories.values())) or names_in(e.rows() for e in entries)

    def _gather(self, split: str) -> tuple[list[_Entry], list[Skipped]]:
        entries: list[_Entry] = []
        skipped: list[Skipped] = []
        splits = self.description.splits
        for source in splits.get(split) or splits[UNSPLIT]:
            entries += self._entries(source, skipped)
        if split not in splits:
            pattern = re.compile(self.description.conventions.sequences[split], re.IGNORECASE)
            entries = [entry for entry in entries if pattern.match(entry.name)]
        return entries, skipped

    def _entries(self, source: SplitSource, skipped: list[Skipped]) -> Iterator[_Entry]:
        rules = self.description.conventions
        if source.visible == source.infrared and rules.endings == rules.folders == ("", ""):
            raise InputError(f"{source.visible}: is given for both cameras")
        visible = self._images(source.visible, rules.endings[0], rules.folders[0])
        infrared = self._images(source.infrared, rules.endings[1], rules.folders[1])
        keys = frames = visible | infrared
        if source.selection:
            path, lines = source.selection
            listed = [(pairing.resolve(line, frames), number, line) for number, line in lines]
            keys = {key: frames[key] for key, _, _ in listed if key}
            missing = (f"{path}, line {number}: {line}" for key, number, line in listed if not key)
            skipped += [Skipped("listed frame with no images", detail) for detail in missing]
        pairs, unpaired = pairing.match(visible, infrared, keys)
        skipped += unpaired

        labels = self._labels_by_frame(source, frames, skipped)
        if pairs and not labels.keys() & pairs.keys():
            raise InputError(
                f"{source.labels}: no label file is named like an image in {source.visible}"
            )
        for key, pair in pairs.items():
            if broken := [path for path in pair[1:] if not looks_readable(path)]:
                skipped += [Skipped("broken image", f"{path}: not an image") for path in broken]
            elif key in labels:
                yield _Entry(*pair, labels[key], source.labelled_camera)
            elif rules.every_frame_labelled and source.labels.is_dir():
                yield _Entry(*pair, functools.partial(Rows, pair.visible), source.labelled_camera)
            else:
                skipped.append(Skipped("pair with no labels", pair.visible))

    def _labels_by_frame(
        self, source: SplitSource, frames: Mapping[str, object], skipped: list[Skipped]
    ) -> dict[str, Callable[[], Rows]]:
        found: dict[str, Callable[[], Rows]] = {}
        sources = chain.from_iterable(self.description.splits.values())
        shared = any(other.labels == source.labels and other != source for other in sources)
        for reference, (where, rows) in self._labels(source.labels).items():
            key = reference if reference in frames else pairing.resolve(reference, frames)
            if key in found:
                raise InputError(f"{where}: a second set of labels for the frame {key}")
            if key:
                found[key] = rows
            elif not shared:
                skipped.append(Skipped("labels with no images", where))
        return found

    def _index_labels(self, place: Path) -> dict[str, tuple[str, Callable[[], Rows]]]:
        """By the frame that they name: where each set of labels is, and how to read it."""
        if place.is_file():
            file = coco.read(place)
            self._categories |= file.categories
            return {name: (f"{place}: {name}", _given(rows)) for name, rows in file.images}
        label_format = self.description.conventions.label_format
        return {
            key: (file.path, _Once(file.path, label_format))
            for key, file in _label_files(place, label_format).items()
        }


class _Once:
    """Reads a label file when it is first needed."""

    __slots__ = ("_format", "_path", "_rows")

    def __init__(self, path: str, label_format: str | None) -> None:
        self._path, self._format = path, label_format
        self._rows: Rows | None = None

    def __call__(self) -> Rows:
        self._rows = self._rows or _read_labels(self._path, self._format)
        return self._rows


def _given(rows: Rows) -> Callable[[], Rows]:
    return lambda: rows


def _stem(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if (dot + suffix).lower() in SUFFIXES else name


def _label_files(folder: Path, label_format: str | None) -> dict[str, pairing.Named]:
    suffixes = LABEL_SUFFIXES
    if label_format:
        suffixes = frozenset({".xml" if label_format == "voc" else ".txt"})
    files = files_below(folder, suffixes)
    return pairing.index((path, name) for path, name in files if name.lower() != "classes")


def _read_labels(path: str, label_format: str | None) -> Rows:
    return voc.read(path) if path.lower().endswith(".xml") else text.read(path, label_format)


def _assemble(
    description: Description,
    names: Any,
    entries: list[_Entry],
    skipped: list[Skipped],
    categories: Mapping[str, str],
) -> PairedDataset:
    rules = description.conventions
    classes = Classes(names, rules, description.names_from)
    frames = [
        Frame(*entry[:3], *classes.apply(entry.rows(), skipped), entry.labelled_camera)
        for entry in entries
    ]
    rotated = any(f.annotation.rotated for f in frames) if rules.rotated is None else rules.rotated
    positions = {number: classes.position(name) for number, name in categories.items()}
    category_ids = {number: -1 if p is None else max(p, -1) for number, p in positions.items()}
    return PairedDataset(
        *(frames, classes.names, rotated, description.title, skipped),
        *(description.homography, rules.margin, category_ids or None),
    )
