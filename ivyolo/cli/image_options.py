"""Options for how images reach the network. Training stores them with the weights."""

from typing import Annotated, Any

from typer import Option

from ivyolo.cli.options import given

_PANEL = "Images"

Homography = Annotated[
    str | None,
    Option(
        help="Visible pixels to infrared ones: a file from `register`, or nine numbers.",
        rich_help_panel=_PANEL,
    ),
]
ThermalRange = Annotated[
    tuple[float, float] | None,
    Option(
        metavar="LOW HIGH",
        help="The raw infrared values that become black and white, instead of each image's own.",
        rich_help_panel=_PANEL,
    ),
]
BlackHot = Annotated[
    bool | None,
    Option(
        "--black-hot/--white-hot",
        help="Whether the infrared camera shows hot things dark.",
        rich_help_panel=_PANEL,
    ),
]
Palette = Annotated[
    str | None,
    Option(
        help="For false-colour infrared: auto, a palette's name, or luma for its brightness.",
        rich_help_panel=_PANEL,
    ),
]


def thermal_options(
    thermal_range: tuple[float, float] | None, black_hot: bool | None, palette: str | None
) -> dict[str, Any] | None:
    """The library's ``thermal=``: the fields of ``ThermalLevels`` that the user set, if any."""
    return given(range=thermal_range, black_hot=black_hot, palette=palette) or None
