"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Data = Annotated[Path, Argument(help="A data set's folder or YAML file.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, mps.")]
Precision = Annotated[str, Option(help="auto, float32, bfloat16 or float16.")]
InferencePrecision = Annotated[
    str, Option(help="auto, float32, bfloat16, float16, or on a CPU int8.")
]
ImageSize = Annotated[int | None, Option(help="The long side in pixels. [default: as trained]")]
Iou = Annotated[float | None, Option(help="The IoU above which NMS drops a box. [default: 0.5]")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, so that the library's own defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}
