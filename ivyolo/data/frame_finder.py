"""Finding the frames that label files, lists and patterns refer to."""

import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ivyolo.data.folders import CAMERA_OF_WORD, LABEL_WORDS, read_frame_list, split_of_folder
from ivyolo.data.pairing import (
    NO_MARKERS,
    ImagePair,
    Marker,
    key_of,
    resolve,
    without_folder,
    without_marks,
    without_suffix,
)


class FrameFinder:
    """Looks frames up in ``pairs``, which lie below ``root``, and answers with their positions."""

    def __init__(
        self,
        pairs: Sequence[ImagePair],
        root: Path | None = None,
        markers: Sequence[Marker] = NO_MARKERS,
    ) -> None:
        self._pairs, self._root = pairs, f"{root}/"
        self._by_key = {key_of(pair.name): position for position, pair in enumerate(pairs)}
        subfolders = [marker.subfolder.lower() for marker in markers]
        self._unnamed_folders = {*CAMERA_OF_WORD, *LABEL_WORDS, *subfolders}

    @functools.cached_property
    def _by_other_name(self) -> dict[str, int | None]:
        """Frames by their files' own names, with their folders or without. None marks a tie."""
        positions: dict[str, int | None] = {}
        for position, pair in enumerate(self._pairs):
            folder = pair.name[: pair.name.rfind("/") + 1]
            for path in pair.paths.values():
                stem = without_suffix(path.rpartition("/")[2])
                unmarked = without_marks(stem)
                for key in (key_of(folder + stem), key_of(folder + unmarked), f"/{key_of(stem)}"):
                    if positions.setdefault(key, position) != position:
                        positions[key] = None
        return positions

    def find(self, reference: str, any_split: bool = False) -> int | None:
        """The frame that a name or a path means.

        Splits often reuse their file names, so ``val/1`` is not ``train/1.png`` unless the
        reference may be to ``any_split``.
        """
        if "/" not in reference:
            key = key_of(without_suffix(reference))
            if key in self._by_key:
                return self._by_key[key]
            return self._by_other_name.get(key, self._by_other_name.get(f"/{key}"))
        shorter = without_folder(reference, self._unnamed_folders)
        position = self._look_up(reference, shorter, self._by_key)
        if position is None:
            position = self._look_up(reference, shorter, self._by_other_name)
        if position is None or any_split:
            return position
        meant = _split_of(reference)
        actual = meant and _split_of(self._pairs[position].path.removeprefix(self._root))
        return position if actual in (None, meant) else None

    @staticmethod
    def _look_up(reference: str, shorter: str, known: Mapping[str, int | None]) -> int | None:
        keys = [key for name in {reference, shorter} if (key := resolve(name, known))]
        return known[max(keys, key=len)] if keys else None

    def listed_in(self, path: Path) -> tuple[list[int], list[str]]:
        """The frames that a text file lists, and the lines that name no frame."""
        positions, unknown = set(), []
        for number, line in read_frame_list(path):
            position = self.find(line)
            if position is None and line.startswith("#"):
                continue  # a comment
            if position is None:
                position = self.find(_first_column(line))
            if position is None:
                unknown.append(f"{path}, line {number}: {line}")
            else:
                positions.add(position)
        return sorted(positions), unknown

    def matching(self, pattern: str) -> list[int]:
        """The frames whose name, or a folder that begins their name, fits a glob pattern."""
        pattern = without_suffix(pattern).rstrip("/")
        regex = f"{fnmatch.translate(pattern)}|{fnmatch.translate(f'{pattern}/*')}"
        matches = re.compile(regex, re.IGNORECASE).match
        return [position for position, pair in enumerate(self._pairs) if matches(pair.name)]


def _first_column(line: str) -> str:
    """Columns are separated by spaces only where nothing else separates them."""
    columns = re.split(r"[\t,;]", line)
    return (columns[0] if len(columns) > 1 else line.split(" ")[0]).strip('" ')


def _split_of(path: str) -> str | None:
    """The split that one of the last folders of a file's path is named for."""
    folders = path.split("/")[-4:-1]
    return next(filter(None, map(split_of_folder, reversed(folders))), None)
