"""Choosing some of a split's frames, by patterns or by lists."""

import fnmatch
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ivyolo._support.files import AnyPath
from ivyolo.data.frame_finder import FrameFinder
from ivyolo.data.pairing import ImagePair
from ivyolo.errors import InputError

log = logging.getLogger(__name__)

Subset = AnyPath | Sequence[AnyPath]

_LIST_SUFFIXES = (".txt", ".csv", ".lst", ".list")


def is_list(text: str) -> bool:
    """Whether a text names a file that lists frames. Else it is a pattern."""
    return text.lower().endswith(_LIST_SUFFIXES) and "*" not in text


def select(pairs: Sequence[ImagePair], root: Path | None, subset: Subset) -> list[int]:
    """The positions of the pairs that any of the patterns fits, or any of the files lists."""
    finder = FrameFinder(pairs, root)
    positions: set[int] = set()
    for text in map(str, [subset] if isinstance(subset, str | os.PathLike) else subset):
        if is_list(text):
            chosen, unknown = finder.listed_in(Path(text))
            if chosen and unknown:
                log.warning("%d listed frames are not in the split: %s", len(unknown), unknown[0])
        elif "*" not in text and (position := finder.find(text)) is not None:
            chosen = [position]
        else:
            chosen = finder.matching(text) or _matching_paths(pairs, root, text)
        if not chosen:
            raise InputError(
                f"{text}: selects none of the {len(pairs)} frames, which have names such as"
                f" {pairs[0].name}"
            )
        positions.update(chosen)
    if not positions:
        raise InputError("the subset is empty")
    return sorted(positions)


def _matching_paths(pairs: Sequence[ImagePair], root: Path | None, pattern: str) -> list[int]:
    """Those with an image whose path from ``root`` has parts that fit the pattern."""
    pattern = f"*/{pattern.lower().removeprefix('*/').strip('/')}"
    positions = []
    for position, pair in enumerate(pairs):
        paths = [f"/{os.path.relpath(path, root)}".lower() for path in pair.paths.values()]
        if fnmatch.filter(paths, pattern) or fnmatch.filter(paths, f"{pattern}/*"):
            positions.append(position)
    return positions
