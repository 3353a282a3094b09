"""``ivyolo register``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def register(
    points: Annotated[Path, Argument(help="A row for each point: visible x y, infrared x y.")],
    out: Annotated[Path | None, Option(help="A new YAML file for the homography.")] = None,
) -> None:
    """Fit the homography between two cameras to four or more matching points."""
    from ivyolo._support.files import require_unused, write_bytes
    from ivyolo.imaging.registration import fit_homography

    matrix, errors = fit_homography(points)
    text = (
        f"# Visible to infrared, from {len(errors)} points. In infrared pixels they are off by"
        f" {errors.mean():.2f} on average, and point {errors.argmax() + 1} by {errors.max():.2f}.\n"
        f"homography: {matrix.tolist()}\n"
    )
    if out:
        write_bytes(require_unused(out), text.encode())
    print(text, end="")
