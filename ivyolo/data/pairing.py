"""Matching files by name, and never by position."""

import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ivyolo.data.dataset import Skipped
from ivyolo.data.folders import files_below, natural_order
from ivyolo.errors import InputError
from ivyolo.imaging.images import SUFFIXES

# A stem may end in its camera's name.
ENDINGS = (
    ("_rgb", "_visible", "_vis", "_co"),
    ("_ir", "_infrared", "_thermal", "_lwir", "_previewdata"),
)


class Named(NamedTuple):
    name: str
    path: str


class ImagePair(NamedTuple):
    name: str
    visible: str
    infrared: str


def without_ending(name: str) -> str:
    lower = name.lower()
    if lower.endswith(ENDINGS[0]) or lower.endswith(ENDINGS[1]):
        return name.rpartition("_")[0]
    return name


def key_of(name: str) -> str:
    """What two names of one frame share. ``set00/V000/I1`` is also ``set00_V000_I1``."""
    name = without_ending(name).replace("/", "_")
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def index(files: Iterable[tuple[str, str]]) -> dict[str, Named]:
    found: dict[str, Named] = {}
    for path, name in files:
        other = found.setdefault(key_of(name), Named(without_ending(name), path))
        if other.path != path:
            raise InputError(
                f"{other.path} and {path}: two files for one frame; remove one of them"
            )
    return found


def index_images(
    folder: Path, ending: str | tuple[str, ...] = "", inside: str = ""
) -> dict[str, Named]:
    """The images whose stem has ``ending``, and that lie directly in a folder called ``inside``."""
    files = []
    for path, name in files_below(folder, SUFFIXES):
        if inside:
            *above, stem = name.split("/")
            if not above or above.pop().lower() != inside:
                continue
            name = "/".join((*above, stem))
        if name.lower().endswith(ending):
            files.append((path, name))
    return index(files)


def resolve(reference: str, known: Mapping[str, object]) -> str | None:
    """The key of the frame that a list or a label file means, by the longest tail of its path."""
    stem, dot, suffix = reference.rpartition(".")
    if (dot + suffix).lower() in SUFFIXES | {".txt", ".xml"}:
        reference = stem
    parts = reference.split("/")
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((key for tail in tails if (key := key_of(tail)) in known), None)


def match(
    visible: Mapping[str, Named], infrared: Mapping[str, Named], keys: Iterable[str]
) -> tuple[dict[str, ImagePair], list[Skipped]]:
    """Of the frames ``keys``, those that both cameras have, in natural order, and the others."""
    pairs, skipped = {}, []
    for key in sorted(keys, key=natural_order):
        if key in visible and key in infrared:
            pairs[key] = ImagePair(*visible[key], infrared[key].path)
        else:
            missing, lone = ("infrared", visible) if key in visible else ("visible", infrared)
            skipped.append(Skipped(f"no {missing} partner", lone[key].path))
    return pairs, skipped
