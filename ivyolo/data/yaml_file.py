"""Finding a data set's YAML file, and reading its values with messages that name the key."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ivyolo._support.files import read_text
from ivyolo.data.classes import check_names
from ivyolo.data.folders import CAMERA_OF_WORD, SPLITS, find, split_of_word
from ivyolo.data.formats.labels import PER_IMAGE, WHOLE_SET
from ivyolo.errors import InputError

_PLACES = ("rgb", "ir", "labels", "labels_from", "frames")
_IMAGE_KEYS = {"rgb", "ir", *SPLITS, *(f"{s}_{camera}" for s in SPLITS for camera in ("rgb", "ir"))}
_REGISTER_KEYS = {"homography", "visible_size", "infrared_size"}  # as `ivyolo register` writes
_KEYS = {
    *_IMAGE_KEYS,
    *_REGISTER_KEYS,
    *_PLACES,
    *(f"{split}_{place}" for split in SPLITS for place in _PLACES),
    *(f"{camera}_{marker}" for camera in ("rgb", "ir") for marker in ("ending", "subfolder")),
    "aliases",
    "cameras",
    "drop",
    "drop_unknown",
    "format",
    "ignore",
    "kpt_shape",
    "layout",
    "margin",
    "names",
    "nc",
    "path",
    "registered",
    "rotated",
    "skip_unlabelled",
    "stated_size",
}
# Other tools write these, and they change nothing here.
_FOREIGN_KEYS = {"download", "roboflow", "channels", "ch", "flip_idx", "kpt_names"}
_USUAL_NAMES = ("data", "dataset")
_EMPTY = ("", "null", "~")


def _our_spelling(key: str) -> str:
    """``valid_thermal`` and ``val2`` are ``val_ir``, and ``visible`` is ``rgb``."""
    key = key.strip().lower().replace("-", "_")
    if key.removesuffix("2") in SPLITS and key.endswith("2"):
        return f"{key[:-1]}_ir"
    short = {"visible": "rgb", "infrared": "ir"}
    words = [split_of_word(w) or short.get(CAMERA_OF_WORD.get(w, ""), w) for w in key.split("_")]
    return next((k for k in ("_".join(words), "_".join(words[::-1])) if k in _KEYS), key)


def _parse(path: Path) -> Any:
    """Every value stays text, so that classes called ``no`` or ``1.0`` keep their names."""

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            keys = [key.value for key, _ in node.value]
            mapping = super().construct_mapping(node, deep)
            if len(mapping) < len(keys):
                repeat = next(key for n, (key, _) in enumerate(node.value) if key.value in keys[:n])
                line = repeat.start_mark.line + 1
                raise InputError(f"{path}, line {line}: {repeat.value} is given twice")
            return mapping

    try:
        return yaml.load(read_text(path).replace("\t", "  "), Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or "it is not text"
        raise InputError(f"{path}{line}: not valid YAML ({cause})") from None


def _not_a_description(path: Path) -> InputError:
    return InputError(f"{path}: not a data set's YAML file, which has keys such as train and names")


class YamlFile:
    """The keys of a data set's YAML file, in our spelling. A folder without one has no keys."""

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        self.path = path
        self.values: dict[str, Any] = {}
        spellings: dict[str, str] = {}
        for key, value in content.items():
            ours = _our_spelling(key)
            if value not in _EMPTY and self.values.setdefault(ours, value) != value:
                raise InputError(f"{path}: {spellings[ours]} and {key} mean the same, but differ")
            spellings[ours] = key

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        """Read the file that the user named."""
        content = _parse(path)
        if not isinstance(content, dict) or not (file := cls(path, content)).values.keys() & _KEYS:
            raise _not_a_description(path)
        return file

    @classmethod
    def in_folder(cls, folder: Path) -> tuple["YamlFile", list[Path]]:
        """A folder's YAML file, and the others in it that have keys of ours.

        Files that name images or classes come first, then ``data.yaml``, then the rest. A file
        that holds only a homography is one from ``ivyolo register``, and is used only on request.
        """
        files = []
        for path in find(folder, "*.yaml") + find(folder, "*.yml"):
            if isinstance(content := _parse(path), dict):
                files.append(cls(path, content))
            elif content and path.stem.lower() in _USUAL_NAMES:
                raise _not_a_description(path)
        usual = [file for file in files if file.path.stem.lower() in _USUAL_NAMES]
        files = [file for file in files if file.values.keys() & _KEYS or file in usual]
        chosen = (
            [file for file in files if file.values.keys() & {"names", *_IMAGE_KEYS}]
            or usual
            or [file for file in files if file.values.keys() & (_KEYS - _REGISTER_KEYS)]
        )
        if len(chosen) > 1:
            names = " and ".join(file.path.name for file in chosen)
            raise InputError(f"{folder}: holds {names}; name one of them")
        others = [file.path for file in files if file not in chosen]
        return (chosen[0] if chosen else cls(folder / "data.yaml", {})), others

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def unknown_keys(self) -> list[str]:
        """Keys that mean nothing here. One that is nearly ours is an error."""
        unknown = [key for key in self.values if key not in _KEYS | _FOREIGN_KEYS]
        for key in unknown:
            for ours in difflib.get_close_matches(key, _KEYS - self.values.keys(), 1, cutoff=0.8):
                raise InputError(f"{self.path}: {key} is not a key; did you mean {ours}?")
        return unknown

    def texts(self, key: str) -> list[str]:
        """A value that is one text or a list of them, as a list."""
        value = self.values.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in values):
            raise InputError(f"{self.path}: {key} must be a text or a list of texts")
        return values

    def text(self, key: str) -> str:
        """A value that is one text, or "" if the key is absent."""
        value = self.values.get(key, "")
        if not isinstance(value, str):
            raise InputError(f"{self.path}: {key} must be a single value")
        return value

    def choice(self, key: str, choices: Sequence[str], value: str | None = None) -> str | None:
        """The key's value, or ``value`` from its list, if it is one of ``choices``."""
        value = (self.text(key) if value is None else value).lower()
        value = CAMERA_OF_WORD.get(value, value)
        if value and value not in choices:
            raise InputError(f"{self.path}: {key} must be {' or '.join(choices)}, not {value}")
        return value or None

    def flag(self, key: str) -> bool | None:
        """True or false, or None if the key is absent."""
        value = self.text(key).lower()
        value = {"yes": "true", "no": "false"}.get(value, value)
        return self.choice(key, ("true", "false"), value) == "true" if value else None

    def label_format(self) -> str | None:
        """The labels' format, if the file states it."""
        stated = self.choice("format", [*PER_IMAGE, *WHOLE_SET])
        return "yolo-pose" if "kpt_shape" in self and stated in (None, "yolo") else stated

    def existing(self, root: Path, key: str, text: str) -> Path:
        """A path that the file gives from ``root``."""
        text = text.replace("\\", "/")
        # Roboflow writes ../train for a folder that lies beside the file.
        options = [root / Path(text).expanduser(), root / text.removeprefix("../")]
        for option in options:
            if option.exists():
                return Path(os.path.normpath(option))
        raise InputError(f"{self.path}: {key} is {options[0]}, which does not exist")

    def names(self) -> list[str]:
        """The classes, given as a list or by number."""
        names = self.values["names"]
        if isinstance(names, dict):
            if set(names) != {str(number) for number in range(len(names))}:
                raise InputError(f"{self.path}: the numbers in names must run from 0 with no gap")
            names = [names[str(number)] for number in range(len(names))]
        if not isinstance(names, list) or not names or not all(isinstance(n, str) for n in names):
            raise InputError(f"{self.path}: names must be a list, such as [person, car]")
        if "" in names:
            raise InputError(
                f"{self.path}: class {names.index('')} has no name. One that begins with # needs"
                " quotes, or YAML takes it for a comment"
            )
        if self.values.get("nc", str(len(names))) != str(len(names)):
            raise InputError(f"{self.path}: nc is {self.values['nc']}, but names has {len(names)}")
        return check_names(names, self.path)
