"""All the splits of a data set, with one list of classes, kind of box and homography."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ivyolo._support.files import AnyPath
from ivyolo.data.catalogue import Catalogue, Listing, SharedLabelsError
from ivyolo.data.classes import Classes, names_in
from ivyolo.data.dataset import Frame, PairedDataset, Skipped, class_key
from ivyolo.data.describing import describe
from ivyolo.data.description import UNSPLIT, Description
from ivyolo.data.folders import split_of_word
from ivyolo.data.formats.annotation import Rows
from ivyolo.data.frames import FrameBuilder
from ivyolo.data.identity import TrainedOn
from ivyolo.data.pairing import ImagePair
from ivyolo.data.splitting import FEWEST_TO_SPLIT, hold_out
from ivyolo.data.yaml_writer import to_yaml
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.files import read_size
from ivyolo.imaging.images import Size
from ivyolo.imaging.registration import as_homography, with_sizes
from ivyolo.model.input_settings import Homography, ThermalLevels

log = logging.getLogger(__name__)


class Collection:
    """A data set in a folder or a YAML file. The arguments are those of ``open_dataset``."""

    def __init__(
        self,
        path: AnyPath,
        homography: Any = None,
        *,
        cameras: str | None = None,
        thermal: ThermalLevels | Mapping[str, Any] | None = None,
        trained_on: Mapping[str, Any] | None = None,
        default_homography: Homography | None = None,
    ) -> None:
        self.path = Path(path)
        self._description = describe(self.path, cameras)
        self._given_homography = as_homography(homography) or self._description.homography
        self._default_homography = default_homography
        self._thermal = ThermalLevels().updated(thermal)
        self._trained_on = TrainedOn.from_json(trained_on)
        self._catalogue = Catalogue(self._description)
        self._datasets: dict[tuple[str, ...], PairedDataset] = {}
        # Folders, files and keys that were seen and not used.
        self.unused = list(self._description.unused)
        if "test" in self._description.splits and "test" not in self._stated:
            self.unused.append(f"{self._description.splits['test'][0].images}: has no labels")
        for line in self.unused:
            log.warning("Not used: %s", line)

    @functools.cached_property
    def description(self) -> Description:
        """The description, with all that the labels and the images' headers add to it."""
        rules = self._description.conventions
        if len(self._listings) == len(self._stated):
            formats = {rows.format for rows in self._all_rows()} - {None}
            label_format = rules.label_format or (formats.pop() if len(formats) == 1 else None)
            rules = replace(
                rules, names=self._names, rotated=self._rotated, label_format=label_format
            )
        return replace(self._description, conventions=rules, homography=self._homography)

    def to_yaml(self) -> str:
        """The description as a YAML file, which opens as the same data set."""
        return to_yaml(self.description)

    @property
    def splits(self) -> list[str]:
        """The names of the splits that can be opened."""
        return ["train", "val"] if self._to_divide else self._stated

    @property
    def _stated(self) -> list[str]:
        """The data set's own splits. Test images often come without labels."""
        splits = self._description.splits
        has_labels = {split: any(s.labels for s in sources) for split, sources in splits.items()}
        return [split for split in splits if has_labels[split] or split != "test"] or list(splits)

    @property
    def _to_divide(self) -> bool:
        """Whether there is no split to validate on, so that frames must be held out."""
        return self._stated in (["train"], [UNSPLIT])

    def split(self, name: str) -> PairedDataset:
        """Open ``train``, ``val``, ``test`` or ``all``."""
        name = split_of_word(name.lower()) or name.lower()
        if self._to_divide and name in ("train", "val"):
            return self._divided(self._dataset(self._stated, "data set"), name)
        if name == "val" and name not in self._stated:
            name = "test" if "test" in self._stated else name
        if name != UNSPLIT and name not in self._description.splits:
            raise InputError(f"{self.path}: has no {name} split, only {' and '.join(self.splits)}")
        dataset = self._dataset(self._stated if name == UNSPLIT else [name], f"{name} split")
        return replace(dataset, origin=f"{dataset.origin}, {name} split")

    def leftovers(self) -> list[Skipped]:
        """The images and labels that are in none of the splits that were opened."""
        return self._catalogue.leftovers()

    def _divided(self, whole: PairedDataset, name: str) -> PairedDataset:
        trained = self._trained_on.recognises(whole)
        if any(trained) and not all(trained):
            held, how = [not known for known in trained], "the frames that were not trained on"
        elif len(whole) >= FEWEST_TO_SPLIT:
            held, how = hold_out([frame.name for frame in whole.frames])
        else:
            if name == "val":
                log.warning(
                    "%s: too few pairs to hold any out, so val is the same as train", self.path
                )
            return replace(whole, origin=f"{whole.origin}, all pairs, too few to split")
        frames = [f for f, out in zip(whole.frames, held, strict=True) if out == (name == "val")]
        origin = f"{whole.origin}, {name} split made by holding out {how}"
        return replace(whole, frames=frames, origin=origin, held_out=True)

    def _dataset(self, splits: Sequence[str], title: str) -> PairedDataset:
        if tuple(splits) in self._datasets:
            return self._datasets[tuple(splits)]
        description, rules = self._description, self._description.conventions
        listings = [self._catalogue.listing(split) for split in splits]
        entries = {entry.pair.path: entry for listing in listings for entry in listing.entries}
        builder = FrameBuilder(
            rules=rules,
            classes=Classes(self._names, rules, description.names_from),
            rotated=self._rotated,
            cameras=description.cameras,
            homography=self._homography,
            skipped=list(dict.fromkeys(item for listing in listings for item in listing.skipped)),
        )
        frames = builder.build(list(entries.values()))
        if not frames:
            cause = "".join(f" ({kind}: {detail})" for kind, detail in builder.skipped[-1:])
            raise InputError(f"{self.path}: the {title} has no labelled pair of images{cause}")
        if not rules.registered and self._homography is None:
            self._refuse_unregistered(frames)

        one_camera = "" if description.cameras == "both" else f", {description.cameras} only"
        dataset = self._datasets[tuple(splits)] = PairedDataset(
            frames=frames,
            names=builder.classes.names,
            rotated=self._rotated,
            origin=description.title + one_camera,
            skipped=builder.skipped,
            homography=self._homography if any(len(f.paths) == 2 for f in frames) else None,
            margin=rules.margin,
            category_ids=category_ids(builder.classes, listings, self._names),
            cameras=description.cameras,
            thermal=self._thermal,
            aliases=builder.classes.aliases,
            notes=builder.notes,
            root=description.root,
        )
        return dataset

    def _refuse_unregistered(self, frames: Sequence[Frame]) -> None:
        pairs = [frame.pair for frame in frames if frame.visible and frame.infrared]
        problem = f"{self.path}: the cameras of {self._description.title} do not line up"
        if any(visible != infrared for visible, infrared in _sizes(pairs)):
            raise InputError(
                f"{problem}. Fit a homography with `ivyolo register`, and give it in a YAML file or"
                " as --homography; or use --cameras infrared"
            )
        if pairs:
            log.warning(
                "%s, but this copy has images of one size, and is taken as aligned", problem
            )

    @functools.cached_property
    def _listings(self) -> list[Listing]:
        """Those of all the splits that can be read. The others fail when they are asked for."""
        listings = []
        for split in self._stated:
            try:
                listings.append(self._catalogue.listing(split))
            except SharedLabelsError:
                raise
            except InputError:
                continue
        return listings

    def _all_rows(self) -> Iterable[Rows]:
        return (entry.rows for listing in self._listings for entry in listing.entries)

    @functools.cached_property
    def _names(self) -> list[str]:
        """The classes as they are listed, before any is merged or left out."""
        if self._description.conventions.names:
            return list(self._description.conventions.names)
        listed: dict[str, str] = {}
        for name in (name for listing in self._listings for name in listing.names):
            listed.setdefault(class_key(name), name)
        return list(listed.values()) or names_in(self._all_rows())

    @functools.cached_property
    def _rotated(self) -> bool:
        stated = self._description.conventions.rotated
        return has_rotated_boxes(self._all_rows()) if stated is None else stated

    @functools.cached_property
    def _homography(self) -> Homography | None:
        """The one in force, tied to the image sizes that it serves."""
        homography = self._given_homography or self._default_homography
        if homography is None or (self._given_homography and homography.visible_size):
            return homography
        pairs = {pair for s in self._description.sources() for pair in self._catalogue.pairs(s)}
        cut = self._description.conventions.without_margin
        sizes = sorted((cut(visible), cut(infrared)) for visible, infrared in _sizes(pairs))
        if self._given_homography or any(homography.fits(*pair) for pair in sizes):
            return with_sizes(homography, sizes)
        if sizes:
            log.warning(
                "%s: the weights' homography is for other image sizes, and is not used", self.path
            )
        return None


def _sizes(pairs: Iterable[ImagePair]) -> Iterable[tuple[Size, Size]]:
    """The visible and infrared sizes of the pairs that have both images."""
    for pair in pairs:
        if pair.visible and pair.infrared:
            with contextlib.suppress(BrokenImageError):  # reported when its split is opened
                yield read_size(pair.visible), read_size(pair.infrared)


def has_rotated_boxes(files: Iterable[Rows]) -> bool:
    """Polygons of four points count as rotated boxes, unless most polygons have other counts."""
    quadrilaterals = other_polygons = 0
    for rows in files:
        if rows.rotated_boxes:
            return True
        quadrilaterals += rows.quadrilaterals
        other_polygons += rows.other_polygons
    return quadrilaterals > other_polygons


def category_ids(
    classes: Classes, listings: Sequence[Listing], listed: Sequence[str]
) -> dict[str, int] | None:
    """``PairedDataset.category_ids``: COCO's ids, or the numbers of the listed classes."""
    names = {number: name for own in listings for number, name in own.category_ids.items()}
    if not names and list(listed) == classes.names:
        return None
    names = names or {str(number): name for number, name in enumerate(listed)}
    positions = {number: classes.position(name) for number, name in names.items()}
    return {number: -1 if p is None else max(p, -1) for number, p in positions.items()}
