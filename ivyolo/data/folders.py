"""Looking through folders with no regard to letter case, and what their names say."""

import fnmatch
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ivyolo._support.files import read_text
from ivyolo.errors import InputError

SPLITS = ("train", "val", "test")
CAMERA_WORDS = {
    "visible": ("visible", "vis", "vi", "rgb", "color", "colour"),
    "infrared": ("infrared", "ir", "lwir", "thermal", "tir"),
}
CAMERA_OF_WORD = {word: camera for camera, words in CAMERA_WORDS.items() for word in words}
LABEL_WORDS = ("labels", "label", "annotations", "annotation", "labeltxt")

_SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idate|idation)?|eval)|(?P<test>test(?:ing)?))"
    r"(?:set)?"
)


def words_of(name: str) -> list[str]:
    """The runs of letters in a name, in lower case."""
    return re.findall(r"[^\W\d_]+", name.lower())


def split_of_word(word: str) -> str | None:
    """``train``, ``val`` or ``test`` for a word such as ``training`` or ``valid``."""
    match = _SPLIT_WORD.fullmatch(word)
    return match.lastgroup if match else None


@functools.lru_cache(maxsize=1024)
def split_of_folder(name: str) -> str | None:
    """The split that a folder is named for, with no other word: ``val2017``, ``test_set``."""
    words = [word for word in words_of(name) if word != "set"]
    return split_of_word(words[0]) if len(words) == 1 else None


def split_named_in(name: str) -> str | None:
    """The one split that any of a name's words stand for."""
    return _only(map(split_of_word, words_of(name)))


def camera_named_in(name: str) -> str | None:
    """The one camera that any of a name's words stand for."""
    return _only(map(CAMERA_OF_WORD.get, words_of(name)))


def _only(meanings: Iterable[str | None]) -> str | None:
    distinct = set(meanings) - {None}
    return distinct.pop() if len(distinct) == 1 else None


def is_clutter(name: str) -> bool:
    """Whether this is something that an operating system left in a folder."""
    return name.startswith(".") or name == "__MACOSX"


def find(root: Path, pattern: str) -> list[Path]:
    """What matches ``pattern``, parts of which may hold ``*``, below ``root``."""
    paths = [root]
    for part in pattern.split("/"):
        matches = re.compile(fnmatch.translate(part.replace("[", "[[]")), re.IGNORECASE).match
        paths = [
            folder / name
            for folder in paths
            if folder.is_dir()
            for name in sorted(filter(matches, os.listdir(folder)))  # noqa: PTH208 (it may be long)
            if not is_clutter(name)
        ]
    return paths


def subfolders(folder: Path) -> list[Path]:
    """The folders directly in a folder, in order."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not is_clutter(entry.name)]
    return [folder / name for name in sorted(names)]


def one_of(candidates: Iterable[Path], subject: object, what: str, key: str) -> Path | None:
    """The only candidate, or None. Several are an error that says which YAML ``key`` decides."""
    paths = list(dict.fromkeys(candidates))
    if len(paths) > 1:
        raise InputError(
            f"{subject}: {what} could be {' or '.join(map(str, paths))}. Say which in a YAML file,"
            f" with `{key}:`"
        )
    return paths[0] if paths else None


def files_below(folder: Path, suffixes: frozenset[str]) -> Iterator[tuple[str, str]]:
    """Each such file's path, and its name: the path from ``folder``, with no suffix."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    visited = set()
    for place, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(place))
        folders[:] = [
            name
            for name in sorted(folders)
            if not is_clutter(name) and os.path.realpath(f"{place}/{name}") not in visited
        ]
        prefix = "".join(f"{part}/" for part in Path(place).relative_to(folder).parts)
        for file in sorted(files):
            stem, dot, suffix = file.rpartition(".")
            if (dot + suffix).lower() in suffixes and not is_clutter(file):
                yield f"{place}{os.sep}{file}", prefix + stem


def natural_order(name: str) -> tuple[int | str, ...]:
    """A sort key that puts ``frame9`` before ``frame10``."""
    parts: list[int | str] = list(re.split(r"([0-9]{1,18})", name.casefold()))
    parts[1::2] = map(int, parts[1::2])
    return tuple(parts)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    lines = (line.strip() for line in read_text(path).splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def read_frame_list(path: Path) -> list[tuple[int, str]]:
    """The entries of a list of frames, as paths with forward slashes, and their line numbers."""
    entries = ((n, line.rstrip(",;").strip('"').replace("\\", "/")) for n, line in read_lines(path))
    return [(number, entry) for number, entry in entries if entry]
