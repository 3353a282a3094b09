"""An exported network in ONNX Runtime."""

import json
from pathlib import Path

import torch
from torch import Tensor

from ivyolo._support.files import MEGABYTE, read_bytes
from ivyolo.errors import InputError, require_packages
from ivyolo.inference.engine import Engine, Output
from ivyolo.model.input_settings import check_image_size


class OnnxEngine(Engine):
    """Preparation and NMS stay on the CPU. The network takes CUDA if ONNX Runtime has it."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(
        self, path: Path, image_size: int | None, device: str | torch.device | None, precision: str
    ) -> None:
        require_packages("onnxruntime")
        import onnxruntime

        if precision not in ("auto", "float32"):
            raise InputError(f"{path}: an exported network runs in float32, not {precision}")
        kind, _, index = str(device or "auto").partition(":")
        has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        if kind not in ("auto", "cpu") and not (kind == "cuda" and has_cuda):
            raise InputError(f"device {device} cannot be used: this ONNX Runtime does not have it")
        gpu = [("CUDAExecutionProvider", {"device_id": index or 0})] * (has_cuda and kind != "cpu")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would otherwise spin on while torch's do the steps round the network.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        onnxruntime.disable_telemetry_events()

        content = read_bytes(path, 2048 * MEGABYTE)
        try:
            self._session = onnxruntime.InferenceSession(
                content, options, [*gpu, "CPUExecutionProvider"]
            )
        except Exception as error:  # its errors share no other base
            raise InputError(f"{path}: not an ONNX file ({str(error).splitlines()[0]})") from None
        try:
            metadata = self._session.get_modelmeta().custom_metadata_map
            self.names, self.rotated, size = (
                json.loads(metadata[key]) for key in ("names", "rotated", "image_size")
            )
        except (KeyError, ValueError):
            raise InputError(f"{path}: an ONNX file, but not one from `ivyolo export`") from None
        self.image_size = check_image_size(size if image_size is None else image_size)

    def network(self, images: Tensor) -> Output:
        visible, infrared = (part.contiguous().numpy() for part in images.split(3, dim=1))
        outputs = self._session.run(["boxes", "scores"], {"visible": visible, "infrared": infrared})
        boxes, scores = map(torch.from_numpy, outputs)
        return Output(scores, lambda chosen: boxes.take_along_dim(chosen[..., None], dim=1))
