"""``ivyolo check-data``."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ivyolo.cli.options import Data, Homography, Json


def check_data(
    data: Data,
    out: Annotated[
        Path | None, Option(help="A new folder for the sheet. [default: one in runs/]")
    ] = None,
    as_json: Json = False,
    homography: Homography = None,
) -> None:
    """Report what a data set holds and what is wrong with it, and draw some of its pairs."""
    from ivyolo.data import report as inspection

    report = inspection.check_data(data, out, homography)
    print(json.dumps(report, indent=1) if as_json else inspection.as_text(report))
