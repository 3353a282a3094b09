"""``ivyolo predict``."""

import contextlib
import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ivyolo.cli.detection_options import (
    ClassAgnostic,
    Classes,
    Tile,
    TileSize,
    class_names,
    confidences,
)
from ivyolo.cli.image_options import BlackHot, Homography, Palette, ThermalRange, thermal_options
from ivyolo.cli.options import Device, ImageSize, InferencePrecision, Iou, given

log = logging.getLogger(__name__)


def predict(
    weights: Annotated[Path, Argument(help="A checkpoint or an ONNX file.")],
    out: Annotated[Path, Option(help="A new folder for the results.")],
    visible: Annotated[str | None, Option(help="An image, folder, video, camera or URL.")] = None,
    infrared: Annotated[str | None, Option(help="The same for the other camera.")] = None,
    offset: Annotated[
        float, Option(help="Seconds by which events come later in the infrared video.")
    ] = 0,
    save: Annotated[
        list[str] | None,
        Option(help="Also write a yolo or coco data set, dota results, or mot tracks."),
    ] = None,
    images: Annotated[bool, Option(help="Put the images in a saved data set.")] = True,
    pictures: Annotated[bool, Option(help="Write both views with their boxes.")] = True,
    track: Annotated[bool, Option("--track", help="Give each object a track_id.")] = False,
    confidence: Annotated[
        list[str] | None, Option(help="A number, or person=0.4 for one class. [default: 0.25]")
    ] = None,
    classes: Classes = None,
    iou: Iou = None,
    class_agnostic: ClassAgnostic = False,
    max_detections: Annotated[int | None, Option(help="[default: 300 a frame or tile]")] = None,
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
    """Detect in images, folders, videos or live cameras. Writes a JSON line for each frame."""
    from ivyolo.imaging.losses import Losses
    from ivyolo.inference.call_settings import CONFIDENCE, changed_settings
    from ivyolo.inference.detector import Detector
    from ivyolo.inference.output import Outputs, Written, category_ids_of, write_predictions

    detector = Detector.load(weights, image_size, device, precision)
    thermal = thermal_options(thermal_range, black_hot, palette)
    outputs = Outputs(
        formats=save or (),
        pictures=pictures,
        images=images,
        main_camera="infrared" if visible is None else "visible",
        inputs=changed_settings(detector.input_settings, homography, thermal),
        category_ids=category_ids_of(detector),
    )
    written, losses = Written(), Losses()
    stream: Any = detector.stream(
        visible,
        infrared,
        offset,
        track=track or "mot" in outputs.formats,
        losses=losses,
        confidence=confidences(confidence, detector.names, CONFIDENCE),
        classes=class_names(classes, detector.names),
        class_agnostic=class_agnostic,
        tile=tile_size or tile,
        homography=homography,
        thermal=thermal,
        warn_truncated=False,
        **given(iou=iou, max_detections=max_detections),
    )
    try:
        with contextlib.closing(stream):
            write_predictions(stream, out, outputs, written)
    finally:
        if written.frames:
            print(f"{written.objects} objects in {written.frames} frames; results are in {out}")
        if written.truncated_frames:
            cut = written.truncated_frames
            log.warning("%d frames had more objects than were kept; raise --max-detections", cut)
        if losses:
            log.warning("Lost on the way in: %s", losses)
