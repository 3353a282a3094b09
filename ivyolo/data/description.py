"""A data set's description: where its files are, and what its labels mean.

Every data set resolves to one of these before any label is read. It has a YAML form, which
``describing`` reads and ``yaml_writer`` writes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ivyolo.data.dataset import Margin
from ivyolo.data.pairing import NO_MARKERS, Marker
from ivyolo.imaging.images import Size
from ivyolo.model.input_settings import Homography

UNSPLIT = "all"


@dataclass(frozen=True)
class SplitSource:
    """A folder of images for each camera, and their labels. A split has one or more of these."""

    visible: Path | None
    infrared: Path | None
    labels: Path | None = None  # a folder with a file for each image, or one file for all
    labels_from: str | None = None  # the camera that the labels were drawn on, if it is known
    frames: Path | str | None = None  # only the frames that this file lists, or this pattern fits

    @property
    def images(self) -> Path:
        """Its first folder of images."""
        folder = self.visible or self.infrared
        assert folder is not None
        return folder


Splits = Mapping[str, Sequence[SplitSource]]  # by train, val and test, or else UNSPLIT alone


@dataclass(frozen=True)
class Conventions:
    """What is peculiar to a data set, wherever its folders are."""

    names: Sequence[str] | None = None  # in the order of the numbers in YOLO labels
    aliases: Mapping[str, str] = field(default_factory=dict)  # a class, and the one it merges into
    ignore: Sequence[str] = ("DontCare",)  # classes that mark ignore regions
    drop: Sequence[str] = ()  # classes whose labels are left out
    drop_unknown: bool = False  # whether a class that is not in `names` is left out, or an error
    label_format: str | None = None
    rotated: bool | None = None
    skip_unlabelled: bool = False  # whether a frame with no label file is left out, or is empty
    stated_size: str | None = None  # "scale" or "ignore", for labels that state another image size
    markers: tuple[Marker, Marker] = NO_MARKERS
    margin: Margin | None = None
    registered: bool = True  # False if the cameras are known to need a homography

    def without_margin(self, size: Size) -> Size:
        """An image's size once any margin is cut off."""
        return self.margin.cut(size) if self.margin else size


@dataclass(frozen=True)
class Description:
    """All that is needed to open a data set."""

    title: str
    root: Path
    splits: Splits
    conventions: Conventions = Conventions()
    cameras: str = "both"
    homography: Homography | None = None
    names_from: str = "the data set"  # for messages
    unused: Sequence[str] = ()  # folders and settings that were seen and not used, each with why

    def sources(self) -> Iterator[SplitSource]:
        """Those of all the splits."""
        for sources in self.splits.values():
            yield from sources
