"""Export to ONNX."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from ivyolo import ops
from ivyolo._support.files import AnyPath, require_unused, write_bytes
from ivyolo.errors import InputError, require_packages
from ivyolo.imaging.preparation import BLANK
from ivyolo.model import IVYOLO
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import MULTIPLE

_PREPARATION = {
    "visible": "RGB, 8-bit levels divided by 255",
    "infrared": "grey, 8-bit levels divided by 255; deeper images are first stretched linearly"
    " between the percentiles 0.5 and 99.5 of their 3x3 median",
    "resize": "long side to image_size, bilinear with antialiasing, keeping the aspect",
    "pad_to_multiple_of": MULTIPLE,
    "pad_sides": "right and bottom",
    "pad_level": BLANK,
    "absent_camera_level": BLANK,
}


class _Decoded(nn.Module):
    def __init__(self, model: IVYOLO) -> None:
        super().__init__()
        self.model = model

    def forward(self, visible: Tensor, infrared: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.model(visible, infrared)
        return predictions.boxes(), predictions.class_logits.sigmoid()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own insides."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def export_onnx(weights: AnyPath, out: AnyPath) -> None:
    """Write a checkpoint's network as the new file ``out``, in standard operators and float32.

    The inputs are ``visible`` ``[N, 3, H, W]`` and ``infrared`` ``[N, 1, H, W]`` in 0..1, with any
    N and any multiples of 32. The outputs are ``boxes`` ``[N, A, 5]`` and ``scores``
    ``[N, A, classes]``, before NMS. The metadata holds the names and the preparation, as JSON.
    """
    require_packages("onnx", "onnxscript")
    if Path(out).suffix.lower() != ".onnx":
        raise InputError(f"{out}: the name must end in .onnx")
    require_unused(out)
    checkpoint = Checkpoint.load(weights)
    example = torch.zeros(2, 3, 96, 128), torch.zeros(2, 1, 96, 128)
    cells = (torch.export.Dim(name, min=1, max=1024) for name in ("rows", "columns"))
    sizes = dict(
        zip((0, 2, 3), (torch.export.Dim("batch"), *(MULTIPLE * n for n in cells)), strict=True)
    )
    with ops.use_backend("reference"), _quietly():
        program = torch.onnx.export(
            _Decoded(checkpoint.model).eval(),
            example,
            input_names=["visible", "infrared"],
            output_names=["boxes", "scores"],
            dynamic_shapes=(sizes, sizes),
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    config = checkpoint.model.config
    metadata = {
        "names": config.names,
        "rotated": config.rotated,
        "image_size": checkpoint.image_size,
        "boxes": "cx, cy, w, h in input pixels, and radians from +x towards +y",
        "preparation": _PREPARATION,
    }
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    write_bytes(out, model.SerializeToString())
