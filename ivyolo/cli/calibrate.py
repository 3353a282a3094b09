"""``ivyolo calibrate``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ivyolo.cli.options import Data


def calibrate(
    weights: Annotated[Path, Argument(help="A checkpoint.")],
    data: Data,
    out: Annotated[Path, Option(help="A new .safetensors file.")],
    split: Annotated[str, Option(help="train, val, test or all.")] = "train",
) -> None:
    """Copy a checkpoint, adding the activation ranges that int8 needs."""
    from ivyolo._support.files import require_unused
    from ivyolo.data import open_dataset
    from ivyolo.inference import calibration
    from ivyolo.model.checkpoint import Checkpoint

    require_unused(out)
    checkpoint = Checkpoint.load(weights)
    dataset = open_dataset(
        data,
        split,
        homography=checkpoint.input_settings.homography,
        thermal=checkpoint.input_settings.thermal,
        cameras=checkpoint.model.config.cameras,
    )
    ranges = calibration.calibrate(checkpoint.model, dataset, checkpoint.image_size)
    out.parent.mkdir(parents=True, exist_ok=True)
    replace(checkpoint, activation_ranges=ranges).save(out)
    print(f"Wrote {out}, which runs with --precision int8")
