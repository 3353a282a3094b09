"""An exported network in ONNX Runtime."""

from typing import Any

import torch
from torch import Tensor

from ivyolo.errors import InputError, require_packages
from ivyolo.inference.engine import Engine, Output
from ivyolo.inference.onnx_file import OnnxFile
from ivyolo.inference.weights_info import WeightsInfo
from ivyolo.model.input_settings import MULTIPLE, check_image_size


class OnnxEngine(Engine):
    """Preparation and NMS stay on the CPU. The network takes CUDA if ONNX Runtime has it."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self,
        file: OnnxFile,
        image_size: int | None,
        device: str | torch.device | None,
        precision: str,
    ) -> None:
        self._session = _open_session(file, device)
        metadata = file.verified(self._session.get_modelmeta().custom_metadata_map)
        if metadata.get("end_to_end"):
            raise InputError(
                f"{file.path}: an end-to-end file, which runs without ivyolo. Load the checkpoint,"
                " or a file exported without --end-to-end"
            )
        try:
            self.info = WeightsInfo.from_json(metadata)
        except (KeyError, TypeError):
            raise InputError(f"{file.path}: an ONNX file, but not from `ivyolo export`") from None
        stored_precision = metadata.get("precision", "float32")
        if precision not in ("auto", stored_precision):
            raise InputError(f"{file.path}: was exported in {stored_precision}, not {precision}")

        self.names = self.info.names
        self.rotated = self.info.rotated
        self.image_size = self.info.image_size if image_size is None else image_size
        check_image_size(self.image_size)
        if "checksum" not in metadata and not self._gives_numbers():
            raise InputError(f"{file.path}: a damaged file (its network gives NaN)")

    def network(self, images: Tensor) -> Output:
        """Run the file on prepared images ``[B, 4, H, W]``."""
        visible, infrared = (part.contiguous().numpy() for part in images.split(3, dim=1))
        outputs = self._session.run(["boxes", "scores"], {"visible": visible, "infrared": infrared})
        boxes, scores = map(torch.from_numpy, outputs)
        return Output(scores, lambda anchors: boxes.take_along_dim(anchors[..., None], dim=1))

    def _gives_numbers(self) -> bool:
        output = self.network(torch.ones(1, 4, MULTIPLE, MULTIPLE))
        boxes = output.decode(torch.arange(output.scores.shape[1])[None])
        return bool(output.scores.isfinite().all() and boxes.isfinite().all())


def _open_session(file: OnnxFile, device: str | torch.device | None) -> Any:
    require_packages("onnxruntime")
    import onnxruntime

    kind, _, index = str(device or "auto").partition(":")
    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if kind not in ("auto", "cpu") and not (kind == "cuda" and has_cuda):
        raise InputError(f"device {device} cannot be used: this ONNX Runtime does not have it")
    providers: list[Any] = ["CPUExecutionProvider"]
    if has_cuda and kind != "cpu":
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": index or 0}))

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin on while torch's do the steps round the network.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    onnxruntime.disable_telemetry_events()
    try:
        return onnxruntime.InferenceSession(file.content, options, providers)
    except Exception as error:  # its errors share no other base
        cause = str(error).splitlines()[0]
        raise InputError(f"{file.path}: not an ONNX file, or a damaged one ({cause})") from None
