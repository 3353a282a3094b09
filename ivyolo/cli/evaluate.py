"""``ivyolo eval``."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ivyolo.cli.options import Device, Homography, ImageSize, Iou, Json, Precision, given


def evaluate(
    data: Annotated[Path, Argument(help="A data set, or with --detections its labels alone.")],
    weights: Annotated[Path | None, Option(help="A checkpoint or an ONNX file.")] = None,
    detections: Annotated[Path | None, Option(help="A COCO, DOTA or KAIST result file.")] = None,
    protocol: Annotated[str, Option(help="coco, dota, probiou or kaist.")] = "coco",
    split: Annotated[str, Option(help="train, val, test or all.")] = "val",
    condition: Annotated[
        str, Option(help="pair, infrared-only, visible-only, or shifted (by 4 pixels).")
    ] = "pair",
    max_detections: Annotated[
        int | None, Option(help="For a class in an image. [default: 100 for coco, else none]")
    ] = None,
    out: Annotated[Path | None, Option(help="A new folder for curves and confusions.")] = None,
    save: Annotated[
        list[str] | None, Option(help="Also write the detections there: coco, dota or kaist.")
    ] = None,
    as_json: Json = False,
    iou: Iou = None,
    image_size: ImageSize = None,
    homography: Homography = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Score weights, or any detector's result file."""
    from ivyolo.evaluation import evaluator
    from ivyolo.inference.detector import Detector

    scores = evaluator.evaluate(
        weights and Detector.load(weights, image_size, device, precision),
        data,
        **given(detections=detections, max_detections=max_detections, out=out, save=save),
        **given(protocol=protocol, split=split, condition=condition, iou=iou),
        homography=homography,
    )
    print(json.dumps(scores.as_dict(), indent=1) if as_json else scores)
