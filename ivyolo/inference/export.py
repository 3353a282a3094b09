"""Export to ONNX."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from ivyolo import ops
from ivyolo._support.files import AnyPath, require_unused, write_bytes
from ivyolo.errors import InputError, require_packages
from ivyolo.imaging.preparation import BLANK
from ivyolo.inference.call_settings import changed_settings, checked_limits
from ivyolo.inference.end_to_end import EndToEnd
from ivyolo.inference.onnx_file import serialize
from ivyolo.inference.plan.reference import ReferenceNetwork
from ivyolo.inference.plan.tracing import Traceable
from ivyolo.inference.weights_info import WeightsInfo
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import MULTIPLE, check_image_size
from ivyolo.model.network import OwnModel

if TYPE_CHECKING:
    import onnx

_INFRARED_TYPES = {"uint8": torch.uint8, "uint16": torch.uint16, "float32": torch.float32}
_PREPARATION = {
    "visible": "RGB, 8-bit levels divided by 255",
    "infrared": "grey, white-hot, 8-bit levels divided by 255; see input_settings for raw images",
    "resize": "long side to image_size, bilinear with antialiasing, keeping the aspect",
    "pad_to_multiple_of": MULTIPLE,
    "pad_sides": "right and bottom",
    "pad_level": BLANK,
    "absent_camera_level": BLANK,
}


def export_onnx(
    weights: AnyPath | Checkpoint,
    out: AnyPath,
    *,
    model: OwnModel | None = None,
    precision: str = "float32",
    symmetric: bool = False,
    end_to_end: bool = False,
    infrared_type: str = "uint8",
    image_size: int | None = None,
    homography: Any = None,
    thermal: Any = None,
    **thresholds: Any,
) -> None:
    """Write a checkpoint as the new file ``out``, in standard ONNX operators.

    The plain form is the network alone. Its inputs are ``visible`` ``[N, 3, H, W]`` and
    ``infrared`` ``[N, 1, H, W]`` in 0..1, with any N and any multiples of 32. Its outputs are
    ``boxes`` ``[N, A, 5]`` and ``scores`` ``[N, A, classes]``, before NMS.

    Args:
        model: For a checkpoint with parts of your own, as for :meth:`IVYOLO.load`.
        precision: ``float32``, or ``int8`` for QuantizeLinear and DequantizeLinear nodes.
        symmetric: With int8, signed activations with a zero point of 0, as TensorRT requires.
        end_to_end: Put preparation and NMS inside, as :class:`EndToEnd` describes.
        infrared_type: The end-to-end file's infrared input: ``uint8``, or ``uint16`` or
            ``float32`` for raw thermal images.
        image_size: The end-to-end file's, if it is not to be that of training.
        homography, thermal: Change the settings that are stored with the weights.
        thresholds: The end-to-end file's ``confidence``, ``iou``, ``max_detections``, ``classes``
            and ``class_agnostic``, as for a call to the Detector.
    """
    require_packages("onnx", "onnxscript")
    if Path(out).suffix.lower() != ".onnx":
        raise InputError(f"{out}: the name must end in .onnx")
    if precision not in ("float32", "int8"):
        raise InputError(f"precision must be float32 or int8, not {precision!r}")
    if symmetric and precision != "int8":
        raise InputError("symmetric is for precision int8")
    if infrared_type not in _INFRARED_TYPES:
        choices = ", ".join(_INFRARED_TYPES)
        raise InputError(f"infrared_type must be one of {choices}, not {infrared_type!r}")
    if not end_to_end and (thresholds or image_size or infrared_type != "uint8"):
        raise InputError("thresholds, image_size and infrared_type are for an end-to-end file")
    require_unused(out)

    checkpoint = weights if isinstance(weights, Checkpoint) else Checkpoint.load(weights, model)
    settings = changed_settings(checkpoint.input_settings, homography, thermal)
    info = replace(WeightsInfo.of(checkpoint), input_settings=settings)
    if precision == "int8":
        network = DecodedNetwork(_quantized(checkpoint, symmetric))
    else:
        network = DecodedNetwork(copy.deepcopy(checkpoint.model).cpu().float())
    metadata: dict[str, Any] = {"precision": precision, "end_to_end": end_to_end}
    if end_to_end:
        limits = checked_limits(info.names, **thresholds)
        if image_size is not None:
            info = replace(info, image_size=check_image_size(image_size))
        graph = _trace_end_to_end(EndToEnd(network, info, limits), _INFRARED_TYPES[infrared_type])
        info = replace(info, trained_on=None)  # only `ivyolo eval` reads it
        metadata["boxes"] = "cx, cy, w, h in source pixels, and radians from +x towards +y"
        metadata["max_detections"] = limits.max_detections
    else:
        graph = _trace_network(network)
        metadata["boxes"] = "cx, cy, w, h in input pixels, and radians from +x towards +y"
        metadata["preparation"] = _PREPARATION
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    write_bytes(out, serialize(graph, info.to_json() | metadata))


def _quantized(checkpoint: Checkpoint, symmetric: bool) -> ReferenceNetwork:
    graph = Traceable.for_int8(checkpoint.model).example
    return ReferenceNetwork(graph, checkpoint.activation_ranges, symmetric)


class DecodedNetwork(nn.Module):
    """A network that gives every anchor's box and class scores."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, visible: Tensor, infrared: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.model(visible, infrared)
        return predictions.boxes(), predictions.class_logits.sigmoid()


def _trace_network(network: nn.Module) -> "onnx.ModelProto":
    examples = {"visible": torch.zeros(2, 3, 96, 128), "infrared": torch.zeros(2, 1, 96, 128)}
    sizes = {
        0: Dim("batch"),
        2: MULTIPLE * Dim("rows", min=1, max=1024),
        3: MULTIPLE * Dim("columns", min=1, max=1024),
    }
    return _trace(network, examples, dict.fromkeys(examples, sizes), ["boxes", "scores"])


def _trace_end_to_end(module: EndToEnd, infrared_type: torch.dtype) -> "onnx.ModelProto":
    """With a homography the inputs have its sizes, so that a runtime refuses any others."""
    homography = module.homography
    visible_size = (homography and homography.visible_size) or (1200, 900)
    infrared_size = (homography and homography.infrared_size) or (800, 600)
    examples = {
        "visible": torch.zeros(visible_size[1], visible_size[0], 3, dtype=torch.uint8),
        "infrared": torch.zeros(infrared_size[1], infrared_size[0], dtype=infrared_type),
    }
    if module.info.cameras != "both":
        examples = {module.info.cameras: examples[module.info.cameras]}
    sizes = {camera: {0: f"{camera}_height", 1: f"{camera}_width"} for camera in examples}
    return _trace(module, examples, None if homography else sizes, ["boxes", "scores", "labels"])


def _trace(
    module: nn.Module, examples: dict[str, Tensor], dynamic_sizes: Any, output_names: list[str]
) -> "onnx.ModelProto":
    with ops.use_backend("reference"), _quietly():
        program = torch.onnx.export(
            module.eval(),
            kwargs=examples,
            input_names=list(examples),
            output_names=output_names,
            dynamic_shapes=dynamic_sizes,
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.name = node.metadata_props.get("name", node.name)
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's warnings about its own internals while it runs."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
