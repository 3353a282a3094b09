"""``ivyolo train``."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from ivyolo.cli.options import Data, Device, Homography, Precision
from ivyolo.errors import InputError


def train(
    data: Data,
    out: Annotated[Path, Option(help="A new folder for the run.")],
    epochs: int = 300,
    batch_size: Annotated[int, Option(help="Images to a step, over all processes.")] = 32,
    accumulate: Annotated[int, Option(help="Divide each step into this many passes.")] = 1,
    image_size: Annotated[int, Option(help="The long side in pixels.")] = 640,
    seed: int = 0,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    weights: Annotated[Path | None, Option(help="A checkpoint to fine-tune.")] = None,
    preset: Annotated[str, Option(help="The recipe: default or paper.")] = "default",
    changes: Annotated[
        list[str] | None, Option("--set", help="Change the recipe, as in box_loss=piou2.")
    ] = None,
    scale: Annotated[str | None, Option(help="n, s or m. [default: n]")] = None,
    bi_fusion: bool | None = None,
    shuffle_spp: bool | None = None,
    p2: bool | None = None,
    cameras: Annotated[str | None, Option(help="both, visible or infrared.")] = None,
    homography: Homography = None,
    validate_every: Annotated[int, Option(help="In epochs.")] = 1,
    cache_gigabytes: Annotated[float, Option(help="Memory for decoded images.")] = 4.0,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log there.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Train IV-YOLO. Writes best.safetensors and last.safetensors."""
    options = {k: v for k, v in locals().items() if k not in ("preset", "changes")}
    from ivyolo.training import loop
    from ivyolo.training.config import PRESETS, TrainConfig

    if preset not in PRESETS:
        raise InputError(f"preset must be {' or '.join(PRESETS)}, not {preset!r}")
    recipe = PRESETS[preset].changed(dict(text.partition("=")[::2] for text in changes or ()))
    run = loop.train(TrainConfig(**options, recipe=recipe))
    if os.environ.get("RANK", "0") == "0":
        print(run.summary())
