"""``ivyolo eval``."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ivyolo.cli.detection_options import ClassAgnostic, Classes, Tile, TileSize, class_names
from ivyolo.cli.image_options import BlackHot, Homography, Palette, ThermalRange, thermal_options
from ivyolo.cli.options import Device, ImageSize, InferencePrecision, Iou, Json, given


def evaluate(
    data: Annotated[Path, Argument(help="A data set, or with --detections its labels alone.")],
    weights: Annotated[Path | None, Option(help="A checkpoint or an ONNX file.")] = None,
    detections: Annotated[
        Path | None, Option(help="A COCO, DOTA or KAIST result file, or what `predict` wrote.")
    ] = None,
    protocol: Annotated[str, Option(help="coco, dota, probiou or kaist.")] = "coco",
    split: Annotated[str, Option(help="train, val, test or all.")] = "val",
    subset: Annotated[
        list[str] | None,
        Option(help="Only some frames: a pattern such as 'set06*', or a file that lists them."),
    ] = None,
    classes: Classes = None,
    cameras: Annotated[
        str | None,
        Option(help="both, visible or infrared. [default: as the weights and data have]"),
    ] = None,
    condition: Annotated[
        str, Option(help="pair, infrared-only, visible-only, or shifted (by 4 pixels).")
    ] = "pair",
    max_detections: Annotated[
        int | None, Option(help="For a class in an image. [default: 100 for coco, else none]")
    ] = None,
    pixels: Annotated[
        str | None,
        Option(help="The image that a result file's boxes are in: visible, infrared or cropped."),
    ] = None,
    out: Annotated[Path | None, Option(help="A new folder for curves and confusions.")] = None,
    save: Annotated[
        list[str] | None, Option(help="Also write the detections there: coco, dota or kaist.")
    ] = None,
    as_json: Json = False,
    iou: Iou = None,
    class_agnostic: ClassAgnostic = False,
    tile: Tile = False,
    tile_size: TileSize = None,
    image_size: ImageSize = None,
    homography: Homography = None,
    thermal_range: ThermalRange = None,
    black_hot: BlackHot = None,
    palette: Palette = None,
    device: Device = "auto",
    precision: InferencePrecision = "auto",
) -> None:
    """Score weights, or any detector's result file."""
    from ivyolo.evaluation import evaluator
    from ivyolo.inference.detector import Detector

    detector = None if weights is None else Detector.load(weights, image_size, device, precision)
    scores = evaluator.evaluate(
        detector,
        data,
        detections=detections,
        protocol=protocol,
        split=split,
        subset=subset or None,
        classes=class_names(classes, detector.names if detector else ()),
        max_detections=max_detections,
        condition=condition,
        class_agnostic=class_agnostic,
        tile=tile_size or tile,
        cameras=cameras,
        homography=homography,
        thermal=thermal_options(thermal_range, black_hot, palette),
        pixels=pixels,
        out=out,
        save=save or (),
        **given(iou=iou),
    )
    print(json.dumps(scores.as_dict(), indent=1) if as_json else scores)
