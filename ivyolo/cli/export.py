"""``ivyolo export``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def export(
    weights: Annotated[Path, Argument(help="A checkpoint.")],
    out: Annotated[Path, Option(help="A new .onnx file.")],
) -> None:
    """Write the network as ONNX, for any batch and image size."""
    from ivyolo.inference.export import export_onnx

    export_onnx(weights, out)
    print(f"Wrote {out}")
