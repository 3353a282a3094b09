"""Finding the labels that cannot be used, among all those of a split at once."""

import numpy as np

NO_AREA, OUTSIDE, REPEATED = "label with no area", "label outside its image", "repeated label"


def find_faults(
    records: np.ndarray, classes: np.ndarray, frames: np.ndarray, limits: np.ndarray
) -> dict[str, np.ndarray]:
    """For each kind of fault, which labels have it.

    ``records`` are of the type LABEL. For each there is its class (negative if it is no object's),
    its frame's number, and its image's width and height, which are infinite where unknown.
    """
    x, y = np.ascontiguousarray(records["corners"].T)  # each [4, N]
    left, right, top, bottom = x.min(axis=0), x.max(axis=0), y.min(axis=0), y.max(axis=0)
    width, height = limits.T
    outside = (right <= 0) | (bottom <= 0) | (left >= width) | (top >= height)

    # Comparing labels in full is slow, so it is done only where one number from each is shared.
    summary = frames + left * np.pi + top * np.e + right * np.sqrt(2) + bottom * np.sqrt(3)
    ordered = np.sort(summary)
    suspects = np.isin(summary, ordered[1:][ordered[1:] == ordered[:-1]]) & (classes >= 0)
    repeated = np.zeros(len(records), bool)
    repeated[suspects] = _repeats(records[suspects], classes[suspects], frames[suspects])
    return {NO_AREA: _on_a_line(x, y), OUTSIDE: outside & np.isfinite(width), REPEATED: repeated}


def _on_a_line(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    dx, dy = x[1:] - x[0], y[1:] - y[0]
    parallel = [dx[a] * dy[b] == dx[b] * dy[a] for a, b in ((0, 1), (0, 2), (1, 2))]
    return np.logical_and.reduce(parallel)


def _repeats(records: np.ndarray, classes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Whether an earlier label of the frame has the same class, kind and corners, in any order."""
    points = np.sort(records["corners"][..., 0] + 1j * records["corners"][..., 1], axis=1)
    keys = np.column_stack((frames, classes, records["kind"], points.real, points.imag))
    repeated = np.ones(len(records), bool)
    repeated[np.unique(keys, axis=0, return_index=True)[1]] = False
    return repeated
