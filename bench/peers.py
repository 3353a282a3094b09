"""The networks to time, ours and Ultralytics', and the runtimes that users deploy them in.

The networks are untrained, which changes no convolution's time.
"""

import functools
import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from ivyolo import IVYOLO, ModelConfig
from ivyolo.ops import _cpu_conv

NAMES = ["car", "truck", "bus", "van", "freight car"]


@functools.cache
def optional(name: str) -> ModuleType | None:
    """A peer's package, with everything off that would reach the network; or None, said once."""
    if importlib.util.find_spec(name) is None:
        print(f"- {name} is not installed, so it is left out", flush=True)
        return None
    if name in ("openvino", "nncf") and any(metadata.distributions(name="openvino-telemetry")):
        sys.exit(
            "Uninstall openvino-telemetry first: it reports to Intel when OpenVINO is imported"
        )
    if name != "ultralytics":
        return importlib.import_module(name)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ["YOLO_CONFIG_DIR"] = tempfile.mkdtemp()
    # Importing it would hold this process, and those that we start, to one thread.
    threads = torch.get_num_threads()
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    module = importlib.import_module(name)
    for submodule in ("cfg", "nn.tasks"):
        importlib.import_module(f"ultralytics.{submodule}")
    torch.set_num_threads(threads)
    return module


@torch.no_grad()
def settled(model: nn.Module, *inputs: Tensor) -> nn.Module:
    """With the statistics of ``inputs``, so that its activations and scores are spread as usual.

    The variances are raised a little. A network of random weights would otherwise magnify rounding
    errors far more than a trained one, and its results could not be checked.
    """
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    for norm in norms:
        norm.momentum = 1.0
    model.train()(*inputs)
    for norm, momentum in norms.items():
        norm.momentum = momentum
        norm.running_var.mul_(1.2).add_(0.01)
    return model.eval()


def ours(images: Tensor, **settings: object) -> IVYOLO:
    torch.manual_seed(0)
    model = IVYOLO(ModelConfig(NAMES, rotated=True, **settings))
    return settled(model, images[:, :3], images[:, 3:])


def yolo(name: str, images: Tensor) -> nn.Module:
    """Ultralytics' ``name``, such as yolov8n-obb, for as many channels as ``images`` has."""
    ultralytics = optional("ultralytics")
    torch.manual_seed(0)
    model = ultralytics.nn.tasks.OBBModel(f"{name}.yaml", images.shape[1], len(NAMES), False)
    model.args = ultralytics.cfg.get_cfg()
    return settled(model, images)


def deployed_yolo(name: str, images: Tensor) -> nn.Module:
    """Folded, and with the head that Ultralytics exports."""
    model = yolo(name, images).fuse(verbose=False).requires_grad_(False)
    head = model.model[-1]
    head.export, head.format, head.dynamic = True, "openvino", False
    for module in model.modules():
        if hasattr(module, "forward_split"):
            module.forward = module.forward_split
    model(images)  # makes its anchors
    return model


class Stacked(nn.Module):
    """Our network with the input of the others, giving every anchor's box and scores."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.model(images[:, :3], images[:, 3:])
        return predictions.boxes(), predictions.class_logits.sigmoid()


def in_openvino(
    convert: Callable[[], object], path: Path, precision: str, arrays: list[np.ndarray]
) -> Callable[..., list[np.ndarray]]:
    """A function of uint8 images like ``arrays``, each ``[B, H, W, C]``, on torch's thread count.

    ``convert`` gives the float32 model, which is cached at ``path``. The shapes are static, and the
    images are scaled inside the graph. int8 is NNCF's, with the rest in the CPU's best float type.
    A batch is spread over OpenVINO's streams, which is its fastest way.
    """
    openvino = optional("openvino")
    core = openvino.Core()
    if not path.exists():
        openvino.save_model(convert(), path, compress_to_fp16=False)
    model = core.read_model(path)
    floats = [array[:1].transpose(0, 3, 1, 2).astype(np.float32) / 255 for array in arrays]
    model.reshape({index: list(x.shape) for index, x in enumerate(floats)})
    if precision == "int8":
        quantized = path.with_stem(f"{path.stem}-int8-{floats[0].shape[3]}")
        if not quantized.exists():
            nncf = optional("nncf")
            nncf.set_log_level(50)
            # Correcting the biases takes minutes, and changes no time.
            no_correction = nncf.AdvancedQuantizationParameters(disable_bias_correction=True)
            model = nncf.quantize(
                model, nncf.Dataset([floats]), subset_size=1, advanced_parameters=no_correction
            )
            openvino.save_model(model, quantized, compress_to_fp16=False)
        model = core.read_model(quantized)

    steps = openvino.preprocess.PrePostProcessor(model)
    for index in range(len(arrays)):
        image = steps.input(index)
        image.tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        image.model().set_layout(openvino.Layout("NCHW"))
        image.preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
    batch = len(arrays[0])
    settings = {
        "PERFORMANCE_HINT": "LATENCY" if batch == 1 else "THROUGHPUT",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would pin this thread for the other contenders too
    }
    if batch > 1:
        settings["NUM_STREAMS"] = torch.get_num_threads()
    in_16_bits = precision != "float32" and _cpu_conv.supports(torch.bfloat16)
    settings["INFERENCE_PRECISION_HINT"] = "bf16" if in_16_bits else "f32"
    compiled = core.compile_model(steps.build(), "CPU", settings)
    requests = [compiled.create_infer_request() for _ in range(batch)]

    def infer(*images: np.ndarray) -> list[list[np.ndarray]]:
        if batch == 1:
            requests[0].infer(images, share_inputs=True, share_outputs=True)
        else:
            for index, request in enumerate(requests):
                request.start_async([x[index : index + 1] for x in images], share_inputs=True)
            for request in requests:
                request.wait()
        return [[output.data[0] for output in request.output_tensors] for request in requests]

    return infer


def in_onnx_runtime(path: Path, height: int, width: int) -> Callable[..., list[np.ndarray]]:
    """Our exported file with its shapes fixed, as a function of one uint8 pair."""
    onnxruntime = optional("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls only
    for name, size in (("batch", 1), ("32*rows", height), ("32*columns", width)):
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def infer(visible: np.ndarray, infrared: np.ndarray) -> list[list[np.ndarray]]:
        inputs = {
            name: np.multiply(image.transpose(0, 3, 1, 2), np.float32(1 / 255), order="C")
            for name, image in (("visible", visible), ("infrared", infrared))
        }
        return [[output[0] for output in session.run(["boxes", "scores"], inputs)]]

    return infer
