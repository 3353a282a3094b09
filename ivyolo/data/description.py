"""Where a data set's files are and what its labels mean, before any of them is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ivyolo.data.dataset import Margin

UNSPLIT = "all"


@dataclass(frozen=True)
class SplitSource:
    """Some of a split's frames."""

    visible: Path
    infrared: Path
    labels: Path  # a folder, or a COCO file
    labelled_camera: str | None = None
    # Where given, only these frames count: the list's path, and each line's number and text.
    selection: tuple[Path, Sequence[tuple[int, str]]] | None = None


@dataclass(frozen=True)
class Conventions:
    """What is peculiar to a data set, wherever its folders are. Class names are `class_key`s."""

    names: Sequence[str] | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    regions: frozenset[str] = frozenset()  # classes that mark ignore regions of the first class
    dropped: frozenset[str] = frozenset()
    drop_unknown: bool = False
    # Where both cameras' files share a folder, or are named apart: each one's ending of the stem,
    # or the folder that it is in at any depth.
    endings: tuple[str, str] = ("", "")
    folders: tuple[str, str] = ("", "")
    sequences: Mapping[str, str] = field(default_factory=dict)  # how a split's names begin
    label_format: str | None = None
    margin: Margin | None = None
    rotated: bool | None = None
    every_frame_labelled: bool = True  # then a frame without a label file has no objects


@dataclass(frozen=True)
class Description:
    title: str
    splits: Mapping[str, Sequence[SplitSource]]  # by train, val and test, or else UNSPLIT alone
    conventions: Conventions = Conventions()
    homography: np.ndarray | None = None
    names_from: str = "the data set"
