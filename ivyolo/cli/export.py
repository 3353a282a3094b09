"""``ivyolo export``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ivyolo.cli.image_options import BlackHot, Homography, ThermalRange, thermal_options
from ivyolo.cli.options import given

_PANEL = "With --end-to-end"


def export(
    weights: Annotated[Path, Argument(help="A checkpoint.")],
    out: Annotated[Path, Option(help="A new .onnx file.")],
    precision: Annotated[str, Option(help="float32 or int8.")] = "float32",
    symmetric: Annotated[
        bool, Option("--symmetric", help="Signed int8 activations, which TensorRT requires.")
    ] = False,
    end_to_end: Annotated[
        bool, Option("--end-to-end", help="Put preparation and NMS inside: images in, boxes out.")
    ] = False,
    infrared_type: Annotated[
        str, Option(help="uint8, or uint16 or float32 for raw images.", rich_help_panel=_PANEL)
    ] = "uint8",
    image_size: Annotated[
        int | None, Option(help="The long side. [default: as trained]", rich_help_panel=_PANEL)
    ] = None,
    confidence: Annotated[
        float | None, Option(help="[default: 0.25]", rich_help_panel=_PANEL)
    ] = None,
    iou: Annotated[float | None, Option(help="[default: 0.5]", rich_help_panel=_PANEL)] = None,
    max_detections: Annotated[
        int | None, Option(help="[default: 300]", rich_help_panel=_PANEL)
    ] = None,
    homography: Homography = None,
    thermal_range: ThermalRange = None,
    black_hot: BlackHot = None,
) -> None:
    """Write ONNX: the network alone, or with --end-to-end the whole way from images to boxes."""
    from ivyolo.inference.export import export_onnx

    export_onnx(
        weights,
        out,
        precision=precision,
        symmetric=symmetric,
        end_to_end=end_to_end,
        infrared_type=infrared_type,
        image_size=image_size,
        homography=homography,
        thermal=thermal_options(thermal_range, black_hot, palette=None),
        **given(confidence=confidence, iou=iou, max_detections=max_detections),
    )
    print(f"Wrote {out}")
