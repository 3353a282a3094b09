"""Matching files by name, and never by position."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ivyolo.data.folders import (
    CAMERA_OF_WORD,
    files_below,
    natural_order,
)
from ivyolo.errors import InputError
from ivyolo.imaging.images import SUFFIXES

CAMERAS = ("visible", "infrared")

# A frame's name is its file's, less one of these endings after an underscore.
_ENDINGS = dict.fromkeys(("rgb", "visible", "vis", "co"), "visible") | dict.fromkeys(
    ("ir", "infrared", "thermal", "lwir", "tir", "previewdata"), "infrared"
)
_WORD = "|".join(sorted(CAMERA_OF_WORD | _ENDINGS, key=len, reverse=True))
_CAMERA_MARK = re.compile(rf"^({_WORD})(?:[-_. ]|(?=\d))|(?:[-_. ]|(?<=\d))({_WORD})$")
_ROBOFLOW_HASH = re.compile(r"(_[a-z]{3,4})?\.rf\.\w+$")
_DJI = re.compile(r"dji_(?:(?P<time>\d{14})_)?(?P<number>\d{4})(?:_(?P<lens>[vwzt]))?(?![a-z\d])")
_DJI_SECONDS_APART = 2
_REFERENCE_SUFFIXES = SUFFIXES | {".txt", ".xml", ".json"}


class ImagePair(NamedTuple):
    """A frame's name and the paths of its images, one of which may be missing."""

    name: str
    visible: str | None
    infrared: str | None

    @property
    def path(self) -> str:
        """Its first image's path, for messages."""
        return self.visible or self.infrared or self.name

    @property
    def paths(self) -> dict[str, str]:
        """The images that it has, by camera."""
        paths = {"visible": self.visible, "infrared": self.infrared}
        return {camera: path for camera, path in paths.items() if path}


@dataclass(frozen=True)
class Marker:
    """What sets one camera's files apart: how their stems end, or the folder that they lie in."""

    ending: str = ""
    subfolder: str = ""


NO_MARKERS = (Marker(), Marker())


class _File(NamedTuple):
    name: str
    path: str


def without_ending(name: str) -> str:
    """``a_rgb`` becomes ``a``."""
    start, underscore, ending = name.rpartition("_")
    return start if underscore and ending.lower() in _ENDINGS else name


def key_of(name: str) -> str:
    """What two names of one frame share. ``set00/V000/I1`` is also ``set00_V000_I1``."""
    name = without_ending(name).replace("/", "_")
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def without_marks(stem: str) -> str:
    """A stem in lower case, without Roboflow's hash or a camera's name at either end."""
    return _CAMERA_MARK.sub("", _ROBOFLOW_HASH.sub("", stem.lower()))


def loose_key(name: str) -> str:
    """A key ``without_marks``, and without the time and the lens in a DJI file's name."""
    folder, slash, stem = name.rpartition("/")
    return key_of(folder + slash + _DJI.sub(r"dji_\g<number>", without_marks(stem)))


def camera_of(name: str, markers: Sequence[Marker] = NO_MARKERS) -> str | None:
    """The camera that a file's name, or the name of the folder that it lies in, stands for."""
    folder, _, stem = name.lower().rpartition("/")
    folder = folder.rpartition("/")[2]
    for camera, marker in zip(CAMERAS, markers, strict=True):
        by_ending = marker.ending and stem.endswith(marker.ending.lower())
        if by_ending or (folder and folder == marker.subfolder.lower()):
            return camera
    if folder in CAMERA_OF_WORD:
        return CAMERA_OF_WORD[folder]
    if (dji := _DJI.search(stem)) and dji["lens"]:
        return "infrared" if dji["lens"] == "t" else "visible"
    marks = _CAMERA_MARK.findall(_ROBOFLOW_HASH.sub("", stem))
    word = "".join(marks[-1]) if marks else ""
    return CAMERA_OF_WORD.get(word) or _ENDINGS.get(word)


def without_folder(name: str, folders: Iterable[str]) -> str:
    """``a/lwir/1`` becomes ``a/1``, if the file lies directly in one of ``folders``."""
    parts = name.split("/")
    if len(parts) > 1 and parts[-2].lower() in folders:
        del parts[-2]
    return "/".join(parts)


def without_suffix(reference: str) -> str:
    """A file name less the suffix of an image or a label file."""
    stem, dot, suffix = reference.rpartition(".")
    return stem if (dot + suffix).lower() in _REFERENCE_SUFFIXES else reference


def holds_both_cameras(folder: Path) -> bool:
    """Whether the names below one folder show a frame that has an image from each camera."""
    cameras: dict[str, str] = {}
    for _, name in files_below(folder, SUFFIXES):
        camera = camera_of(name)
        key = camera and loose_key(without_folder(name, CAMERA_OF_WORD))
        if camera and key and cameras.setdefault(key, camera) != camera:
            return True
    return False


def _index(folder: Path, camera: str, marker: Marker, shared: bool) -> dict[str, _File]:
    """One camera's images by key. In a ``shared`` folder the names must tell whose they are."""
    files: dict[str, _File] = {}
    for path, name in files_below(folder, SUFFIXES):
        if marker.subfolder:
            shorter = without_folder(name, [marker.subfolder.lower()])
            if shorter == name:
                continue
            name = shorter
        elif shared and not marker.ending:
            if camera_of(name) != camera:
                continue
            name = without_folder(name, CAMERA_OF_WORD)
        if marker.ending:
            if not name.lower().endswith(marker.ending.lower()):
                continue
            name = name[: -len(marker.ending)]
        other = files.setdefault(key_of(name), _File(without_ending(name), path))
        if other.path != path:
            raise InputError(f"{other.path} and {path}: two files for one frame; remove one")
    return files


def _seconds(name: str) -> float:
    """The time in a DJI file's name, or 0."""
    dji = _DJI.search(name.lower())
    try:
        return datetime.strptime(f"{dji and dji['time']}Z", "%Y%m%d%H%M%S%z").timestamp()
    except ValueError:
        return 0


def _loose_partners(visible: Mapping[str, _File], infrared: Mapping[str, _File]) -> dict[str, str]:
    """For files whose keys differ: each visible key's infrared key."""
    groups = defaultdict(list)
    for key in infrared.keys() - visible.keys():
        groups[loose_key(infrared[key].name)].append((key, _seconds(infrared[key].name)))
    if not groups:
        return {}

    def ambiguous(file: _File, first: _File, second: _File) -> InputError:
        return InputError(
            f"{file.path}: its partner could be {first.path} or {second.path}. Remove one, or"
            " choose in a YAML file with `rgb_ending:` or `ir_ending:`"
        )

    owners: dict[str, str] = {}
    for key in sorted(visible.keys() - infrared.keys()):
        time = _seconds(visible[key].name)
        group = groups.get(loose_key(visible[key].name), [])
        close = sorted(other for other, when in group if abs(when - time) <= _DJI_SECONDS_APART)
        if len(close) > 1:
            raise ambiguous(visible[key], infrared[close[0]], infrared[close[1]])
        if close and owners.setdefault(close[0], key) != key:
            raise ambiguous(infrared[close[0]], visible[owners[close[0]]], visible[key])
    return {key: partner for partner, key in owners.items()}


def pair_folders(
    visible: Path | None, infrared: Path | None, markers: Sequence[Marker] = NO_MARKERS
) -> list[ImagePair]:
    """Every frame that either folder holds, in natural order. They may be one folder."""
    shared = visible == infrared
    visible_files = _index(visible, "visible", markers[0], shared) if visible else {}
    infrared_files = _index(infrared, "infrared", markers[1], shared) if infrared else {}
    if visible_files:
        for key, partner in _loose_partners(visible_files, infrared_files).items():
            infrared_files[key] = infrared_files.pop(partner)
    pairs = []
    for key in sorted(visible_files | infrared_files, key=natural_order):
        first, second = visible_files.get(key), infrared_files.get(key)
        name = (first or infrared_files[key]).name
        pairs.append(ImagePair(name, first and first.path, second and second.path))
    return pairs


def resolve(reference: str, known: Mapping[str, object]) -> str | None:
    """The key of the frame that a path means, by the longest tail of it that is ``known``."""
    parts = without_suffix(reference).split("/")
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((key for tail in tails if (key := key_of(tail)) in known), None)
