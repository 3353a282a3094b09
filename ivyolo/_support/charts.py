"""Charts, drawn with no window and no global state."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ivyolo._support.files import replacing


@contextlib.contextmanager
def chart(path: Path, panels: int = 1, size: tuple[float, float] = (6, 4.5)) -> Iterator[list[Any]]:
    """Yield the axes of a row of panels, each of ``size`` inches, and save them.

    Not for users' text: matplotlib reads ``$`` as mathematics, and its font lacks many scripts.
    """
    from matplotlib.figure import Figure  # takes half a second

    figure = Figure((size[0] * panels, size[1]), layout="constrained")
    yield list(figure.subplots(1, panels, squeeze=False)[0])
    with replacing(path) as partial:
        figure.savefig(partial)
