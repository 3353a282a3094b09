"""Captions that keep clear of small objects and of each other."""

import functools
from collections.abc import Sequence

import numpy as np

from ivyolo.imaging.files import Size
from ivyolo.imaging.lettering import text_mask

Colour = tuple[int, ...]
Rectangle = Sequence[int]  # left, top, right, bottom

_CELL = 4  # free space is tracked in squares of this many pixels


@functools.lru_cache(maxsize=8192)
def tag(text: str, height: int, colour: Colour) -> np.ndarray:
    """Black text on a coloured strip, as RGB."""
    ink = np.pad(text_mask(text, height), ((0, 0), (2, 2)))
    return ((255 - ink[..., None]) / 255 * colour).astype(np.uint8)


def paste(picture: np.ndarray, patch: np.ndarray, left: int, top: int) -> None:
    """Copy in as much of ``patch`` as fits."""
    target = picture[top : top + patch.shape[0], left : left + patch.shape[1]]
    target[:] = patch[: target.shape[0], : target.shape[1]]


class CaptionPlacer:
    """Finds places for captions in the free parts of a picture of this size."""

    def __init__(self, size: Size) -> None:
        self._width, self._height = size
        self._placed: list[tuple[np.ndarray, int, int]] = []
        self._taken = np.zeros((self._height // _CELL + 1, self._width // _CELL + 1), bool)

    def reserve(self, rectangle: Rectangle) -> None:
        """Keep captions off this rectangle."""
        self._cells(rectangle)[:] = True

    def beside(self, box: Rectangle, caption: np.ndarray) -> bool:
        """Put the caption at the first free side of ``box``. False if there is none."""
        left, top, right, bottom = box
        height, width = caption.shape[:2]
        x = max(0, min(left, self._width - width))
        y = max(0, min(top, self._height - height))
        # The space that a box reserves ends at a cell's edge, so a caption starts at the next.
        above, below = top // _CELL * _CELL - height, -(-bottom // _CELL) * _CELL
        before, after = left // _CELL * _CELL - width, -(-right // _CELL) * _CELL
        return self._place(caption, [(x, above), (x, below), (after, y), (before, y), (x, y)])

    def at_an_edge(self, caption: np.ndarray) -> bool:
        """Put the caption at the first free place along the top or the bottom edge."""
        rows = 0, self._height - caption.shape[0]
        return self._place(caption, [(x, y) for y in rows for x in range(0, self._width, 16)])

    def paint(self, picture: np.ndarray) -> None:
        """Paste in every caption that has a place."""
        for caption, left, top in self._placed:
            paste(picture, caption, left, top)

    def _place(self, caption: np.ndarray, corners: Sequence[tuple[int, int]]) -> bool:
        height, width = caption.shape[:2]
        for left, top in corners:
            if not (0 <= left <= self._width - width and 0 <= top <= self._height - height):
                continue
            cells = self._cells((left, top, left + width, top + height))
            if not cells.any():
                cells[:] = True
                self._placed.append((caption, left, top))
                return True
        return False

    def _cells(self, rectangle: Rectangle) -> np.ndarray:
        left, top, right, bottom = (max(0, side) for side in rectangle)
        return self._taken[top // _CELL : -(-bottom // _CELL), left // _CELL : -(-right // _CELL)]
