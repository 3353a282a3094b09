"""``ivyolo register``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ivyolo.cli.image_options import Palette, thermal_options


def register(
    data: Annotated[
        Path | None,
        Argument(help="A data set's folder or YAML file, or a file of matching points."),
    ] = None,
    out: Annotated[Path | None, Option(help="A new YAML file for the homography.")] = None,
    visible: Annotated[
        str | None, Option(help="Instead of a data set: an image, folder, video, camera or URL.")
    ] = None,
    infrared: Annotated[str | None, Option(help="The same for the other camera.")] = None,
    offset: Annotated[
        float, Option(help="Seconds by which events come later in the infrared video.")
    ] = 0,
    palette: Palette = None,
) -> None:
    """Fit the homography between two cameras, from unlabelled pairs or from matching points."""
    from ivyolo._support.files import require_unused, write_bytes
    from ivyolo.cli import register_steps as steps
    from ivyolo.errors import InputError
    from ivyolo.imaging.registration import homography_as_yaml
    from ivyolo.model.input_settings import ThermalLevels

    has_points = (
        data is not None and data.is_file() and data.suffix.lower() not in (".yaml", ".yml")
    )
    has_sources = visible is not None and infrared is not None
    if (visible is None) != (infrared is None) or (not has_points and has_sources == bool(data)):
        raise InputError("give a data set, a file of points, or both --visible and --infrared")
    if out:
        require_unused(out)

    levels = ThermalLevels().updated(thermal_options(None, None, palette))
    if has_sources:
        pairs = steps.pairs_from_sources(visible, infrared, offset, levels)
    else:
        pairs = steps.pairs_from_dataset(data, levels) if data and not has_points else []
    fit = steps.fit_to_points(data, pairs) if data and has_points else steps.fit_to_pairs(pairs)

    text = f"# {fit.remark}\n{homography_as_yaml(fit.homography)}"
    print(text, end="")
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
    overlay = steps.write_overlay(pairs, fit.homography, out) if pairs else None
    if not fit.is_sure:
        raise InputError(
            f"not sure of this homography, so it was not saved; see {overlay}. Use more pairs with"
            " clear edges in both images, check that each pair shows one moment, or give points"
        )
    if out:
        write_bytes(out, text.encode())
    if overlay:
        print(f"# Check it by eye in {overlay}")
