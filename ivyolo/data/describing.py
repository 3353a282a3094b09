"""From a folder or a YAML file to a description. What the file leaves out is looked for."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ivyolo.data import layouts, user_splits
from ivyolo.data.description import UNSPLIT, Description, SplitSource
from ivyolo.data.folders import SPLITS, read_frame_list
from ivyolo.data.image_folders import (
    camera_of_folder,
    find_image_folders,
    infrared_beside,
    is_hit_uav,
    lone_source,
)
from ivyolo.data.label_places import LabelSearch
from ivyolo.data.pairing import CAMERAS
from ivyolo.data.subsets import is_list
from ivyolo.data.yaml_conventions import with_keys, with_names
from ivyolo.data.yaml_file import YamlFile
from ivyolo.errors import InputError
from ivyolo.imaging.registration import as_homography
from ivyolo.model.config import CAMERA_CHOICES
from ivyolo.model.input_settings import Homography

_STATED = "YAML file"  # the title of a data set whose folders are stated


def describe(path: Path, cameras: str | None = None, find_labels: bool = True) -> Description:
    """Describe the data set in a folder or a YAML file. ``cameras`` overrides the file's.

    Without ``find_labels``, only the folders of images are of use.
    """
    if cameras not in (None, *CAMERA_CHOICES):
        raise InputError(f"cameras must be one of {', '.join(CAMERA_CHOICES)}, not {cameras!r}")
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    path = Path(os.path.abspath(path))  # noqa: PTH100 (links stay as they are named)
    file, other_files = (YamlFile.read(path), []) if path.is_file() else YamlFile.in_folder(path)
    return _Describer(file, cameras, find_labels).describe(other_files)


class _Describer:
    def __init__(self, file: YamlFile, cameras: str | None, find_labels: bool) -> None:
        self.file, self.find_labels = file, find_labels
        self.unused = [f"{file.path}: the key {key} is unknown" for key in file.unknown_keys()]
        self.root = self._root()
        self.stated_cameras = file.choice("cameras", CAMERA_CHOICES)
        self.cameras = cameras or self.stated_cameras
        self.labels_from = file.choice("labels_from", CAMERAS)

    def describe(self, other_files: list[Path]) -> Description:
        description = self._places()
        if self.find_labels:
            description = self._with_labels(description)
        homography = self._homography() if self.find_labels else None
        named = self.file.values.get("homography")
        named_file = Path(named).name if isinstance(named, str) else None
        for path in other_files:
            if path.name != named_file:
                self.unused.append(f"{path}: a YAML file that was not named")
        description = with_names(description, self.file)
        return replace(
            description,
            title=self.file.text("layout") or description.title,
            conventions=with_keys(description.conventions, self.file),
            cameras=self._cameras(description),
            homography=homography,
            unused=self.unused,
        )

    def _root(self) -> Path:
        folder = self.file.path.parent
        stated = Path(self.file.text("path").replace("\\", "/")).expanduser()
        for place in (folder / stated, stated):
            if place.is_dir():
                return Path(os.path.abspath(place))  # noqa: PTH100
        # A path from the machine on which the file was written is no reason to fail.
        self.unused.append(f"{self.file.path}: path {stated} does not exist, so it is {folder}")
        return folder

    def _places(self) -> Description:
        """The splits with their folders, and the conventions of a public data set."""
        stated = {split: sources for split in SPLITS if (sources := self._stated_sources(split))}
        if not stated and (sources := self._stated_sources(UNSPLIT)):
            stated = {UNSPLIT: sources}
        description = Description(_STATED, self.root, stated) if stated else self._recognise()
        if all(s.visible is None and is_hit_uav(s.images) for s in description.sources()):
            return replace(description, title="HIT-UAV", conventions=layouts.HIT_UAV)
        return description

    def _with_labels(self, description: Description) -> Description:
        """Look for the labels and the splits that are not known yet."""
        search = LabelSearch(
            root=self.root,
            labels_from=self.labels_from,
            label_format=self.file.label_format(),
            folder_wins=any(split in self.file for split in SPLITS),
        )
        splits = user_splits.complete(search, description.splits)
        if description.title != _STATED:
            splits = user_splits.with_listed_validation(self.root, splits)
        return replace(description, splits=splits)

    def _recognise(self) -> Description:
        """For a file that names no images. It may still name labels and frames."""
        labels = self._path("labels", self.file.text("labels"))
        description = layouts.describe_public(self.root, self.labels_from, labels)
        if description is None:
            folders, unused = find_image_folders(self.root, self._lone_camera)
            self.unused += [f"{folder}: a folder of images in no split" for folder in unused]
            description = Description("folders", self.root, folders)
        splits = dict(description.splits)
        for split in (UNSPLIT, *SPLITS):
            prefix = "" if split == UNSPLIT else f"{split}_"
            says_more = any(prefix + key in self.file for key in ("labels", "frames"))
            base = description.splits.get(split)
            if says_more and not base and split != UNSPLIT:
                base = description.splits.get(UNSPLIT) or description.splits.get("train")
                splits.pop(UNSPLIT, None)
            if base:
                splits[split] = [self._with_stated_labels(source, split) for source in base]
        return replace(description, splits=splits)

    def _with_stated_labels(self, source: SplitSource, split: str) -> SplitSource:
        labels_key, frames_key = self._key(split, "labels"), self._key(split, "frames")
        labels = self._path(labels_key, self.file.text(labels_key))
        labels_from = self.file.choice(self._key(split, "labels_from"), CAMERAS)
        return replace(
            source,
            labels=labels or source.labels,
            labels_from=labels_from or source.labels_from,
            frames=self._frames(frames_key, self.file.text(frames_key)) or source.frames,
        )

    @property
    def _lone_camera(self) -> str | None:
        """Whose the images are, if there is one folder and its name does not say."""
        return self.stated_cameras or self.cameras

    def _key(self, split: str, place: str) -> str:
        """A split's own key for a place, or else the key for all splits."""
        return f"{split}_{place}" if f"{split}_{place}" in self.file else place

    def _path(self, key: str, text: str) -> Path | None:
        return self.file.existing(self.root, key, text) if text else None

    def _frames(self, key: str, text: str) -> Path | str | None:
        return self._path(key, text) if is_list(text) else text or None

    def _stated_sources(self, split: str) -> list[SplitSource]:
        """The sources of a split whose images the file names."""
        keys = {p: self._key(split, p) for p in ("rgb", "ir", "labels", "labels_from", "frames")}
        if split in self.file and keys["rgb"] == "rgb":
            # YOLO's key: images, or a list that chooses among the images given for all splits.
            lists_frames = "rgb" in self.file or "ir" in self.file
            lists_frames &= all(map(is_list, self.file.texts(split)))
            keys["frames" if lists_frames else "rgb"] = split
        mentioned = split == UNSPLIT or any(key.startswith(split) for key in keys.values())
        if not mentioned or not (keys["rgb"] in self.file or keys["ir"] in self.file):
            return []

        columns = {place: self.file.texts(key) or [""] for place, key in keys.items()}
        count = max(map(len, columns.values()))
        if any(len(column) not in (1, count) for column in columns.values()):
            raise InputError(f"{self.file.path}: the lists of {split} folders differ in length")
        rows = [{p: texts[n % len(texts)] for p, texts in columns.items()} for n in range(count)]
        try:
            return [self._stated_source(keys, row) for row in rows]
        except InputError as error:
            if split != "test" or not any(key.startswith("val") for key in self.file.values):
                raise
            self.unused.append(f"the test split: {error}")  # often left over from a template
            return []

    def _stated_source(self, keys: dict[str, str], texts: dict[str, str]) -> SplitSource:
        frames = self._frames(keys["frames"], texts["frames"])
        folders = {place: self._path(keys[place], texts[place]) for place in ("ir", "rgb")}
        for place, path in folders.items():
            if path and path.is_file():
                frames, folders[place] = path, self._folder_of_list(path)
        visible, infrared = folders["rgb"], folders["ir"]
        if visible and infrared:
            named = camera_of_folder(self.root, visible), camera_of_folder(self.root, infrared)
            if named == ("infrared", "visible") and keys["rgb"] in SPLITS:
                raise InputError(
                    f"{self.file.path}: {keys['rgb']} is for the visible images, but names"
                    f" {visible}. Say which is which with `{keys['rgb']}_rgb:` and `{keys['ir']}:`"
                )
        elif visible and not (self.stated_cameras == "visible" and keys["rgb"] not in SPLITS):
            is_infrared = camera_of_folder(self.root, visible) == "infrared"
            infrared = None if is_infrared else infrared_beside(visible)
            if infrared is None and keys["rgb"] in SPLITS:
                lone = lone_source(self.root, visible, self._lone_camera)
                visible, infrared = lone.visible, lone.infrared
        return SplitSource(
            visible=visible,
            infrared=infrared,
            labels=self._path(keys["labels"], texts["labels"]),
            labels_from=self.file.choice(keys["labels_from"], CAMERAS, texts["labels_from"]),
            frames=frames,
        )

    def _folder_of_list(self, path: Path) -> Path:
        """The folder that holds all the images of a list."""
        lines = [line for _, line in read_frame_list(path) if not line.startswith("#")]
        parents = {Path(line).parent for line in lines}
        # CVAT and darknet begin each line with the name of a folder that is not there.
        shortened = {Path(*parent.parts[1:]) for parent in parents}
        for base, relative in (
            (path.parent, parents),
            (self.root, parents),
            (self.root, shortened),
        ):
            folders = [os.path.normpath(base / parent) for parent in relative]
            if folders and relative != {Path()} and all(Path(f).is_dir() for f in folders):
                return Path(os.path.commonpath(folders))
        raise InputError(
            f"{path}: must list paths of images, from its own folder or from {self.root}"
        )

    def _cameras(self, description: Description) -> str:
        present = [c for c in CAMERAS if any(getattr(s, c) for s in description.sources())]
        if len(present) == 2:
            return self.cameras or "both"
        if self.cameras not in (None, present[0]):
            raise InputError(
                f"{self.root}: found only {present[0]} images. To use them alone, give --cameras"
                f" {present[0]}; or name the other camera's folders in a YAML file"
            )
        return present[0]

    def _homography(self) -> Homography | None:
        value = self.file.values.get("homography")
        sizes = {
            k: self.file.values[k] for k in ("visible_size", "infrared_size") if k in self.file
        }
        if sizes and isinstance(value, list):
            value = {"matrix": value, **sizes}
        if isinstance(value, dict):
            value = {key: _numbers_in(item) for key, item in value.items()}
        for folder in (self.file.path.parent, self.root):
            if isinstance(value, str) and os.path.isfile(folder / value):  # noqa: PTH113 (may be long)
                value = folder / value
        return as_homography(value, self.file.path)


def _numbers_in(value: Any) -> Any:
    """A YAML value, which was read as text, with its whole numbers as numbers."""
    if isinstance(value, list):
        return [_numbers_in(item) for item in value]
    return int(value) if isinstance(value, str) and value.isdecimal() else value
