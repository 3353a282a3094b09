"""Looking through folders, with no regard to letter case."""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ivyolo._support.files import read_text
from ivyolo.errors import InputError

SPLIT_WORDS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find(root: Path, pattern: str) -> list[Path]:
    """What matches ``pattern``, parts of which may hold ``*``, below ``root``."""
    found = [root]
    for part in pattern.split("/"):
        matches = re.compile(fnmatch.translate(part.replace("[", "[[]")), re.IGNORECASE).match
        found = [
            folder / name
            for folder in found
            if folder.is_dir()
            for name in sorted(filter(matches, os.listdir(folder)))  # noqa: PTH208 (it may be long)
            if not is_clutter(name)
        ]
    return found


def find_first(root: Path, *patterns: str) -> Path | None:
    return next((path for pattern in patterns for path in find(root, pattern)), None)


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


def natural_order(name: str) -> list[int | str]:
    """Sorts ``frame9`` before ``frame10``."""
    parts = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def read_list(path: Path) -> tuple[Path, list[tuple[int, str]]]:
    """A list of frames, as a source's selection."""
    lines = (line.strip().strip('"').replace("\\", "/") for line in read_text(path).splitlines())
    return path, [(n, line) for n, line in enumerate(lines, 1) if line and line[0] != "#"]
