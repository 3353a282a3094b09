"""Listing a description's frames: which images pair up, and which labels belong to each pair."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ivyolo.data.dataset import Skipped
from ivyolo.data.description import Description, SplitSource
from ivyolo.data.folders import files_below
from ivyolo.data.formats.annotation import Rows
from ivyolo.data.formats.labels import per_image_files, read_per_image, read_whole_set
from ivyolo.data.frame_finder import FrameFinder
from ivyolo.data.image_folders import YAML_EXAMPLE
from ivyolo.data.pairing import (
    NO_MARKERS,
    ImagePair,
    camera_of,
    pair_folders,
    without_suffix,
)
from ivyolo.errors import InputError
from ivyolo.imaging.images import SUFFIXES


class SharedLabelsError(InputError):
    """Different images of two splits have one name, and one label file."""


class Entry(NamedTuple):
    """A frame's images and its labels, as the files have them."""

    pair: ImagePair
    rows: Rows
    labelled_camera: str | None


@dataclass
class Listing:
    """One split's frames, what was left out of it, and the classes that its label files list."""

    entries: list[Entry] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    category_ids: dict[str, str] = field(default_factory=dict)


class _Labels(NamedTuple):
    """One image's labels. ``rows`` is None for a file that has not been read."""

    reference: str  # the name or path of the image that they are for
    where: str
    rows: Rows | None = None


class Catalogue:
    """Lists splits. Folders and label files that several splits share are read once."""

    def __init__(self, description: Description) -> None:
        self._description, self._rules = description, description.conventions
        self._pairs = functools.cache(self._pair_folders)
        self._whole_set = functools.cache(read_whole_set)
        self._listings: dict[str, Listing] = {}
        self._claims: dict[str, tuple[str, str]] = {}  # labels, to the split and image they went to

    def pairs(self, source: SplitSource) -> Sequence[ImagePair]:
        """All the frames in a source's folders, whether or not its split uses them."""
        return self._pairs(source.visible, source.infrared)

    def _pair_folders(self, visible: Path | None, infrared: Path | None) -> list[ImagePair]:
        pairs = pair_folders(visible, infrared, self._rules.markers)
        if visible == infrared and not pairs:
            raise InputError(
                f"{visible}: is given for both cameras, but the names do not tell them apart."
                " Say how in a YAML file, with `rgb_ending:` and `ir_ending:`"
            )
        return pairs

    def listing(self, split: str) -> Listing:
        """Pair a split's images and read their labels."""
        if split not in self._listings:
            listing = Listing()
            for source in self._description.splits[split]:
                listing.entries += self._entries(split, source, listing)
            self._listings[split] = listing
        return self._listings[split]

    def _entries(self, split: str, source: SplitSource, listing: Listing) -> Iterator[Entry]:
        if source.labels is None:
            raise InputError(
                f"{source.images}: found no labels for these images. Write a YAML file with"
                f" {YAML_EXAMPLE}"
            )
        pairs = self.pairs(source)
        finder = FrameFinder(pairs, self._description.root, self._rules.markers)
        labels = self._labels_by_frame(source, finder, listing)
        chosen = self._chosen(source, finder, labels, listing.skipped)
        if chosen and labels.keys().isdisjoint(chosen):
            raise InputError(
                f"{source.labels}: no label file is named like an image in {source.images}"
            )

        unlabelled_is_empty = source.labels.is_dir() and not self._rules.skip_unlabelled
        for position in chosen:
            pair, own = pairs[position], labels.get(position)
            if missing := self._missing_camera(pair, source):
                listing.skipped.append(Skipped(f"no {missing} partner", pair.path))
            elif own:
                self._claim(own.where, split, pair.path)
                rows = own.rows or read_per_image(own.where, self._rules.label_format)
                # A stated size tells the camera more surely than a name such as a_rgb.txt.
                named = None if source.labels_from or rows.size else self._camera_of(own)
                yield Entry(pair, rows, source.labels_from or named)
            elif unlabelled_is_empty:
                yield Entry(pair, Rows(pair.path), source.labels_from)
            else:
                listing.skipped.append(Skipped("pair with no labels", pair.path))

    def _chosen(
        self,
        source: SplitSource,
        finder: FrameFinder,
        labels: dict[int, _Labels],
        skipped: list[Skipped],
    ) -> Sequence[int]:
        """Which of the folders' frames belong to the source's split."""
        if isinstance(source.frames, Path):
            positions, unknown = finder.listed_in(source.frames)
            skipped += [Skipped("listed frame with no images", line) for line in unknown]
            return positions
        if source.frames:
            return finder.matching(source.frames)
        others = self._description.sources()
        split_by_labels = any(
            o.images == source.images and o.labels != source.labels for o in others
        )
        return sorted(labels) if split_by_labels and labels else range(len(self.pairs(source)))

    def _missing_camera(self, pair: ImagePair, source: SplitSource) -> str | None:
        """An image is needed if it is used, or if the labels were drawn on it."""
        for camera, path in (("visible", pair.visible), ("infrared", pair.infrared)):
            is_labelled = source.labels_from == camera and getattr(source, camera)
            if path is None and (self._description.cameras in ("both", camera) or is_labelled):
                return camera
        return None

    def _claim(self, where: str, split: str, image: str) -> None:
        other_split, other_image = self._claims.setdefault(where, (split, image))
        if other_image != image and (split == "train") != (other_split == "train"):
            raise SharedLabelsError(
                f"{where}: could be the labels of {other_image} or of {image}. Give each split its"
                " own labels, or its images their own names"
            )

    def _camera_of(self, labels: _Labels) -> str | None:
        return camera_of(without_suffix(labels.reference), self._rules.markers)

    def _all_labels(self, place: Path) -> list[_Labels]:
        if place.is_dir():
            files = per_image_files(place, self._rules.label_format)
            return [_Labels(name, path) for path, name in files]
        file = self._whole_set(place)
        return [_Labels(name, f"{place}: {name}", rows) for name, rows in file.images]

    def _labels_by_frame(
        self, source: SplitSource, finder: FrameFinder, listing: Listing
    ) -> dict[int, _Labels]:
        assert source.labels is not None
        if source.labels.is_file():
            listing.names += self._whole_set(source.labels).names
            listing.category_ids |= self._whole_set(source.labels).category_ids
        by_frame: dict[int, _Labels] = {}
        shared = self._shares_labels(source)
        any_split = source.labels.is_file() and not shared  # its images may have been moved
        for labels in self._all_labels(source.labels):
            position = finder.find(labels.reference, any_split)
            if position is None:
                if not shared:
                    listing.skipped.append(Skipped("labels with no images", labels.where))
            elif position in by_frame:
                by_frame[position] = self._preferred(source, by_frame[position], labels)
            else:
                by_frame[position] = labels
        return by_frame

    def _shares_labels(self, source: SplitSource) -> bool:
        others = self._description.sources()
        return any(o.labels == source.labels and o.images != source.images for o in others)

    def _preferred(self, source: SplitSource, first: _Labels, second: _Labels) -> _Labels:
        """Of one frame's labels for each camera, those of the labelled one. Else it is an error."""
        cameras = [self._camera_of(first), self._camera_of(second)]
        if None in cameras or cameras[0] == cameras[1]:
            raise InputError(
                f"{first.where} and {second.where}: two sets of labels for one frame. Remove one,"
                " or choose with `format:` in a YAML file"
            )
        return first if cameras[0] == (source.labels_from or "infrared") else second

    def leftovers(self) -> list[Skipped]:
        """The images and shared labels that none of the splits listed so far has mentioned."""
        mentioned = set(self._claims)
        for listing in self._listings.values():
            mentioned.update(entry.pair.path for entry in listing.entries)
            mentioned.update(item.detail for item in listing.skipped)
        leftovers = []
        for source in self._description.sources():
            pairs = self.pairs(source)
            leftovers += [Skipped("frame in no split", pair.path) for pair in pairs]
            if source.visible == source.infrared and self._rules.markers == NO_MARKERS:
                paired = {path for pair in pairs for path in pair.paths.values()}
                images = (path for path, _ in files_below(source.images, SUFFIXES))
                leftovers += [
                    Skipped("image of neither camera", p) for p in images if p not in paired
                ]
            if source.labels and self._shares_labels(source):
                unused = self._all_labels(source.labels)
                leftovers += [Skipped("labels in no split", labels.where) for labels in unused]
        return [item for item in dict.fromkeys(leftovers) if item.detail not in mentioned]
