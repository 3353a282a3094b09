"""Charts, drawn with no window and no global state."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ivyolo._support.files import replacing


@contextlib.contextmanager
def chart(path: Path, panels: int = 1, size: tuple[float, float] = (6, 4.5)) -> Iterator[list[Any]]:
    """Yield the axes of a row of panels, and save them. Text is never read as mathematics."""
    import matplotlib  # takes half a second
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((size[0] * panels, size[1]), layout="constrained")
        yield list(figure.subplots(1, panels, squeeze=False)[0])
        with replacing(path) as partial:
            figure.savefig(partial)
