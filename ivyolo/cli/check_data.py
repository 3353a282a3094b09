"""``ivyolo check-data``."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ivyolo.cli.image_options import BlackHot, Homography, Palette, ThermalRange, thermal_options
from ivyolo.cli.options import Data, Json


def check_data(
    data: Data,
    out: Annotated[
        Path | None, Option(help="A new folder for the report. [default: one in runs/]")
    ] = None,
    as_json: Json = False,
    as_yaml: Annotated[
        bool, Option("--yaml", help="Print only the description, as a file to save and edit.")
    ] = False,
    cameras: Annotated[
        str | None, Option(help="both, visible or infrared. [default: what the data has]")
    ] = None,
    homography: Homography = None,
    thermal_range: ThermalRange = None,
    black_hot: BlackHot = None,
    palette: Palette = None,
) -> None:
    """Report how a data set is read and what is wrong with it, and draw some of its pairs."""
    from ivyolo.data import report
    from ivyolo.data.collection import Collection

    thermal = thermal_options(thermal_range, black_hot, palette)
    collection = Collection(data, homography, cameras=cameras, thermal=thermal)
    if as_yaml:
        print(collection.to_yaml(), end="")
        return
    findings = report.check_data(collection, out)
    print(json.dumps(findings, indent=1) if as_json else report.as_text(findings))
