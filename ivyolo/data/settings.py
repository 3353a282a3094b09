"""From a folder or a YAML file to a description of the data set."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ivyolo._support.files import read_text
from ivyolo.data import discovery
from ivyolo.data.dataset import class_key
from ivyolo.data.description import UNSPLIT, Description, SplitSource
from ivyolo.data.folders import find, find_first, read_list
from ivyolo.data.formats.text import PARSERS
from ivyolo.data.layouts import LAYOUTS
from ivyolo.errors import InputError
from ivyolo.imaging.registration import as_homography

# The keys for a split's visible images, infrared images and labels, each in order of preference.
_KEYS = {
    split: (
        (f"{split}_rgb", f"{split}_visible", split),
        (f"{split}_ir", f"{split}_infrared", f"{split}2"),
        (f"{split}_labels", "labels"),
    )
    for split in ("train", "val", "test")
} | {UNSPLIT: (("visible",), ("infrared",), ("labels",))}
_CHOICES = {
    "labels_from": ("visible", "infrared"),
    "format": (*PARSERS, "voc", "coco"),
    "rotated": ("true", "false"),
}


def describe(path: Path) -> Description:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.is_file():
        return _Settings(path, _read(path)).describe()
    files = [file for pattern in ("*.yaml", "*.yml") for file in find(path, pattern)]
    contents = {file: content for file in files if {"names", "train"} & set(content := _read(file))}
    if len(contents) > 1:
        raise InputError(
            f"{path}: holds {' and '.join(f.name for f in contents)}; name one of them"
        )
    return _Settings(*next(iter(contents.items()), (path / "data.yaml", {}))).describe()


def _read(path: Path) -> dict[str, Any]:
    try:
        # Every value stays text, so that classes called `no` or `1.0` keep their names.
        content = yaml.load(read_text(path).replace("\t", "  "), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or "it is not text"
        raise InputError(f"{path}{line}: not valid YAML ({cause})") from None
    if not isinstance(content, dict):
        raise InputError(
            f"{path}: not a data set's YAML file, which has keys such as train and names"
        )
    return {str(k).lower(): v for k, v in content.items() if v not in ("", "null", "~")}


class _Settings:
    """The keys of a YAML file. Whatever they leave out is looked for."""

    def __init__(self, file: Path, values: dict[str, Any]) -> None:
        self.file, self.values = file, values
        self.root = file.parent
        if "path" in values:
            # A path from the machine on which the file was written is no reason to fail.
            (stated,) = self._texts("path")[:1]
            places = file.parent / stated, Path(stated)
            self.root = next((place for place in places if place.is_dir()), file.parent)
        self.labels_from = self._choice("labels_from")

    def describe(self) -> Description:
        splits = {split: sources for split in _KEYS if (sources := self._sources(split))}
        description = Description("YAML file", splits) if splits else self._recognise()
        conventions, names_from = description.conventions, description.title
        if "names" in self.values:
            conventions, names_from = replace(conventions, names=self._names()), self.file.name
        elif not conventions.names and (listed := self._class_list(description)):
            names = [name for _, name in read_list(listed)[1]]
            conventions, names_from = replace(conventions, names=names), listed.name
        if rotated := self._choice("rotated"):
            conventions = replace(conventions, rotated=rotated == "true")
        label_format = self._choice("format") or conventions.label_format
        homography = self.values.get("homography")
        if isinstance(homography, str) and (self.file.parent / homography).is_file():
            homography = self.file.parent / homography
        return replace(
            description,
            conventions=replace(conventions, label_format=label_format),
            homography=as_homography(homography, self.file),
            names_from=names_from,
        )

    def _recognise(self) -> Description:
        labels = self._paths("labels")[0] if "labels" in self.values else None
        for layout in LAYOUTS:
            if description := layout.describe(self.root, self.labels_from, labels):
                return description
        return Description("folders", discovery.discover(self.root, self.labels_from, labels))

    def _class_list(self, description: Description) -> Path | None:
        folders = [source.labels for sources in description.splits.values() for source in sources]
        places = (*folders, *(folder.parent for folder in folders), self.root)
        return next(filter(None, (find_first(place, "classes.txt") for place in places)), None)

    def _choice(self, key: str) -> str | None:
        value = str(self.values[key]).lower() if key in self.values else None
        if value is not None and value not in _CHOICES[key]:
            raise InputError(
                f"{self.file}: {key} must be {' or '.join(_CHOICES[key])}, not {value}"
            )
        return value

    def _texts(self, key: str) -> list[str]:
        value = self.values[key]
        values = value if isinstance(value, list) else [value]
        if not values or not all(isinstance(item, str) for item in values):
            raise InputError(f"{self.file}: {key} must be a path or a list of paths")
        return [item.replace("\\", "/") for item in values]

    def _paths(self, key: str) -> list[Path]:
        paths = []
        for text in self._texts(key):
            # Exports often write ../train for a folder that lies beside the file.
            options = self.root / Path(text).expanduser(), self.root / text.removeprefix("../")
            path = next((option for option in options if option.exists()), None)
            if path is None:
                raise InputError(f"{self.file}: {key} is {options[0]}, which does not exist")
            paths.append(Path(os.path.normpath(path)))
        return paths

    def _names(self) -> list[str]:
        names = self.values["names"]
        if isinstance(names, dict):
            if set(names) != {str(number) for number in range(len(names))}:
                raise InputError(f"{self.file}: the numbers in names must run from 0 with no gap")
            names = [names[str(number)] for number in range(len(names))]
        if not isinstance(names, list) or not names or not all(isinstance(n, str) for n in names):
            raise InputError(f"{self.file}: names must be a list, such as [person, car]")
        if len({class_key(name) for name in names}) < len(names):
            raise InputError(f"{self.file}: names has one class twice")
        if self.values.get("nc", str(len(names))) != str(len(names)):
            raise InputError(f"{self.file}: nc is {self.values['nc']}, but names has {len(names)}")
        return names

    def _sources(self, split: str) -> list[SplitSource]:
        keys = [next((key for key in keys if key in self.values), None) for keys in _KEYS[split]]
        if keys[0] is None:
            return []
        try:
            visible = self._paths(keys[0])
        except InputError:
            if split == "test" and "val" in {key[:3] for key in self.values}:
                return []  # often a leftover, and asking for it will say that there is none
            raise
        others = [self._paths(key) if key else [None] for key in keys[1:]]
        if (keys[1] and len(others[0]) != len(visible)) or len(others[1]) not in (1, len(visible)):
            raise InputError(f"{self.file}: the lists of {split} folders differ in length")
        return [
            self._source(split, path, *(other[index % len(other)] for other in others))
            for index, path in enumerate(visible)
        ]

    def _source(
        self, split: str, visible: Path, infrared: Path | None, labels: Path | None
    ) -> SplitSource:
        selection = None
        if visible.is_file():
            selection = read_list(visible)
            visible = self._folder_of(*selection)
        if infrared and infrared.is_file():
            infrared = self._folder_of(*read_list(infrared))
        infrared = infrared or discovery.infrared_beside(visible.absolute())
        if infrared is None:
            raise InputError(f"{self.file}: found no infrared folder for {visible}; add {split}_ir")
        camera = self.labels_from
        if labels is None:
            places = self.root, visible.absolute(), infrared.absolute()
            labels, camera = discovery.labels_beside(*places, split, camera)
        return SplitSource(visible, infrared, labels, camera, selection)

    def _folder_of(self, path: Path, lines: list[tuple[int, str]]) -> Path:
        """The folder that holds all the images of a list."""
        parents = {Path(line).parent for _, line in lines}
        for base in (path.parent, self.root):
            folders = [os.path.normpath((base / parent).absolute()) for parent in parents]
            if folders and parents != {Path()} and all(Path(folder).is_dir() for folder in folders):
                return Path(os.path.commonpath(folders))
        raise InputError(
            f"{path}: must list paths of images, from its own folder or from {self.root}"
        )
