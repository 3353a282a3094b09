"""``ivyolo predict``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ivyolo.cli.options import Device, Homography, ImageSize, Iou, Precision, given


def predict(
    weights: Annotated[Path, Argument(help="A checkpoint or an ONNX file.")],
    out: Annotated[Path, Option(help="A new folder for the results.")],
    visible: Annotated[str | None, Option(help="An image, folder, video, camera or URL.")] = None,
    infrared: Annotated[str | None, Option(help="The same for the other camera.")] = None,
    offset: Annotated[
        float, Option(help="Seconds by which events come later in the infrared video.")
    ] = 0,
    save: Annotated[list[str] | None, Option(help="Also write yolo, coco or dota files.")] = None,
    pictures: Annotated[bool, Option(help="Write both views with their boxes.")] = True,
    confidence: Annotated[float | None, Option(help="[default: 0.25]")] = None,
    iou: Iou = None,
    max_detections: Annotated[int | None, Option(help="[default: 300]")] = None,
    image_size: ImageSize = None,
    homography: Homography = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Detect in images, folders, videos or live cameras. Writes a JSON line for each frame."""
    from ivyolo.inference.detector import Detector
    from ivyolo.inference.output import write_predictions

    detector = Detector.load(weights, image_size, device, precision)
    settings = given(confidence=confidence, iou=iou, max_detections=max_detections)
    stream = detector.stream(visible, infrared, offset, homography=homography, **settings)
    frames, objects = write_predictions(stream, out, save or (), pictures)
    print(f"{objects} objects in {frames} frames; results are in {out}")
