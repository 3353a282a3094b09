"""``ivyolo train``."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from ivyolo.cli.image_options import BlackHot, Homography, Palette, ThermalRange, thermal_options
from ivyolo.cli.options import Data, Device, given
from ivyolo.errors import InputError

# An option that is left out is None here, so that --resume can tell it from one at its default.
Number = int | None
Text = str | None
Flag = bool | None


def train(
    data: Data,
    out: Annotated[Path, Option(help="A new folder for the run.")],
    epochs: Annotated[
        Number, Option(help="With --resume, more extend the run. [default: 300]")
    ] = None,
    batch_size: Annotated[
        Number, Option(help="Images in a step, over all processes. [default: 32]")
    ] = None,
    accumulate: Annotated[Number, Option(help="Divide each step into this many passes.")] = None,
    image_size: Annotated[
        Number, Option(help="The long side in pixels. [default: 640, or that of --weights]")
    ] = None,
    tile: Annotated[
        Flag, Option("--tile", help="Cut large images into tiles of --image-size.")
    ] = None,
    seed: Annotated[Number, Option(help="[default: 0]")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    weights: Annotated[Path | None, Option(help="A checkpoint to fine-tune.")] = None,
    pretrained: Annotated[
        bool, Option("--pretrained", help="Download the recommended backbone, and start from it.")
    ] = False,
    backbone: Annotated[
        Text, Option(help="Start from this timm model: a hub name or a folder.")
    ] = None,
    freeze: Annotated[
        list[str] | None, Option(help="A module that does not train, such as backbone.")
    ] = None,
    preset: Annotated[
        Text, Option(help="The recipe: default, fine-tune (as with --weights) or paper.")
    ] = None,
    changes: Annotated[
        list[str] | None, Option("--set", help="Change the recipe, as in box_loss=piou2.")
    ] = None,
    scale: Annotated[Text, Option(help="n, s or m. [default: n]")] = None,
    bi_fusion: Annotated[Flag, Option(help="Without it, the cameras' maps are added.")] = None,
    shuffle_spp: Annotated[Flag, Option(help="Without it, the pooling has no attention.")] = None,
    p2: Annotated[Flag, Option(help="Without it, the finest head has stride 8.")] = None,
    cameras: Annotated[
        Text, Option(help="both, visible or infrared. [default: those in the data]")
    ] = None,
    homography: Homography = None,
    thermal_range: ThermalRange = None,
    black_hot: BlackHot = None,
    palette: Palette = None,
    validate_every: Annotated[Number, Option(help="In epochs. [default: 1]")] = None,
    patience: Annotated[
        Number, Option(help="Stop after this many epochs without a better score.")
    ] = None,
    cache_gigabytes: Annotated[
        float | None, Option(help="Memory for decoded images. [default: by what is free]")
    ] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log there.")] = False,
    deterministic: Annotated[
        Flag, Option(help="Let cuDNN use only algorithms that repeat. [default: on]")
    ] = None,
    device: Device = "auto",
    precision: Annotated[
        Text, Option(help="auto, float32, bfloat16 or float16. [default: auto]")
    ] = None,
) -> None:
    """Train IV-YOLO. Writes best.safetensors and last.safetensors."""
    from ivyolo.model.config import RECOMMENDED_BACKBONE
    from ivyolo.training import loop
    from ivyolo.training.config import PRESETS, TrainConfig
    from ivyolo.training.settings import resolve_settings

    if pretrained and backbone:
        raise InputError("give --pretrained or --backbone, not both")
    if preset is not None and preset not in PRESETS:
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    settings = given(
        epochs=epochs,
        batch_size=batch_size,
        accumulate=accumulate,
        image_size=image_size,
        tile=tile,
        seed=seed,
        resume=resume,
        weights=weights,
        backbone=RECOMMENDED_BACKBONE if pretrained else backbone,
        freeze=freeze or None,
        scale=scale,
        bi_fusion=bi_fusion,
        shuffle_spp=shuffle_spp,
        p2=p2,
        cameras=cameras,
        homography=homography,
        thermal=thermal_options(thermal_range, black_hot, palette),
        validate_every=validate_every,
        patience=patience,
        cache_gigabytes=cache_gigabytes,
        tensorboard=tensorboard,
        deterministic=deterministic,
        device=device,
        precision=precision,
    )
    if preset or changes:
        implied = resolve_settings(TrainConfig(data, out, **settings)).recipe
        recipe = PRESETS[preset] if preset else implied
        texts = {
            name: text for name, _, text in (change.partition("=") for change in changes or ())
        }
        settings["recipe"] = recipe.changed(texts)
    run = loop.train(TrainConfig(data, out, **settings))
    if os.environ.get("RANK", "0") == "0":
        print(run.summary())
