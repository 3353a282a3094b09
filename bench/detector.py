"""The Detector beside deployed runtimes, from two uint8 arrays to boxes on every side.

Each contender's confidence lets 500 candidates through, and peers that need NMS are given ours.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from bench import peers
from bench.race import OURS, Entry, Options, Race, threads
from ivyolo import Detector, ops
from ivyolo.cli.demo_scenes import make_scene
from ivyolo.imaging.preparation import pack
from ivyolo.inference.calibration import activation_ranges
from ivyolo.inference.export import export_onnx
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.ops import _cpu_conv

CANDIDATES = 500
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2_VNNI"}
IN_OPENVINO, IN_ONNX_RUNTIME = "our network, OpenVINO", "our network, ONNX Runtime"
YOLOS = {"yolo26n-obb": "YOLO26n-obb, OpenVINO", "yolov8n-obb": "YOLOv8n-obb, OpenVINO"}
NETWORKS = {
    "n": {},
    "s": {"scale": "s"},
    "m": {"scale": "m"},
    "pretrained": {"backbone": "mobilenetv4_conv_small"},
}
# The largest mean error of the 100 best class logits, as a share of the spread at their own levels.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1, "int8": 0.5}


class Problem:
    """One pair, one of our networks, and what its modules give in plain float32 PyTorch."""

    @torch.no_grad()
    def __init__(self, options: Options, network: str = "n", width: int = 640) -> None:
        self.options, self.network = options, network
        self.width = 160 if options.quick else width
        self.height = self.width * 4 // 5
        scene = make_scene(np.random.default_rng(0), (self.width, self.height))
        self.visible, self.infrared = scene[:2]
        packed = pack(self.visible, self.infrared)
        self.images = torch.from_numpy(packed).permute(2, 0, 1)[None] / 255
        # The same weights serve every size, so that each network is exported once.
        usual = pack(*make_scene(np.random.default_rng(0), (320, 256))[:2])
        model = peers.ours(
            torch.from_numpy(usual).permute(2, 0, 1)[None] / 255, **NETWORKS[network]
        )
        ranges = activation_ranges(model, [packed], self.width)
        self.checkpoint = Checkpoint(model, self.width, activation_ranges=ranges)
        with ops.use_backend("reference"):
            boxes, scores = peers.Stacked(model)(self.images)
        self.boxes, self.scores = boxes[0], scores[0]
        self.confidence = confidence_for(self.scores)

    def check(self, found: tuple[Tensor, Tensor, Tensor], precision: str) -> None:
        """Each of the best boxes found must be one of the network's, with the score that it has."""
        boxes, scores, labels = (torch.as_tensor(column)[:100].cpu() for column in found)
        expected = kept(self.boxes.numpy(), self.scores.numpy(), self.confidence)[1]
        assert len(boxes) >= 0.8 * min(100, len(expected)), (len(boxes), len(expected))
        overlaps, anchors = ops.box_iou_rotated(boxes, self.boxes).max(1)
        assert overlaps.mean() > (0.999 if precision == "float32" else 0.9), overlaps.mean()
        error = (scores.logit() - self.scores[anchors, labels].logit()).abs().mean()
        sizes = [self.height * self.width // s**2 for s in self.checkpoint.model.config.strides]
        spreads = torch.stack([level.logit().std() for level in self.scores.split(sizes)])
        spread = spreads.repeat_interleave(torch.tensor(sizes))[anchors].mean()
        assert error <= TOLERANCES[precision] * spread, (precision, error, spread)

    def ours(self, precision: str, batch: int = 1) -> Callable[[], object]:
        detector = Detector(self.checkpoint, device=self.options.device, precision=precision)
        pair = self.visible, self.infrared
        inputs = pair if batch == 1 else [[image] * batch for image in pair]

        def call() -> object:
            return detector(*inputs, self.confidence, warn_truncated=False)

        for found in [call()] if batch == 1 else call():
            self.check((found.boxes, found.scores, found.labels), precision)
        return call

    @functools.cached_property
    def onnx_file(self) -> os.PathLike:
        path = self.options.cache / f"{self.network}.onnx"
        if not path.exists():
            self.checkpoint.save(path.with_suffix(".safetensors"))
            export_onnx(path.with_suffix(".safetensors"), path)
        return path

    def in_runtime(self, runtime: str, precision: str, batch: int = 1) -> Callable[[], object]:
        """Our exported network."""
        arrays = [np.stack([image] * batch) for image in (self.visible, self.infrared[..., None])]
        if runtime == IN_ONNX_RUNTIME:
            infer = peers.in_onnx_runtime(self.onnx_file, self.height, self.width)
        else:
            infer = peers.in_openvino(
                lambda: peers.optional("openvino").convert_model(self.onnx_file),
                self.options.cache / f"{self.network}.xml",
                precision,
                arrays,
            )

        def call() -> list:
            return [kept(boxes, scores, self.confidence) for boxes, scores in infer(*arrays)]

        found = call()[-1]
        # In less than float32, OpenVINO also rounds the boxes' coordinates and the scores.
        if precision == "float32":
            self.check(found, precision)
        assert len(found[0])
        return call

    def yolo(self, name: str, precision: str) -> Callable[[], object]:
        """On the two images stacked. YOLO26 chooses its 300 boxes itself, and needs no NMS."""
        infer = peers.in_openvino(
            lambda: peers.optional("openvino").convert_model(
                peers.deployed_yolo(name, self.images), example_input=self.images
            ),
            self.options.cache / f"{name}.xml",
            precision,
            [pack(self.visible, self.infrared)[None]],
        )

        def output() -> np.ndarray:
            return infer(pack(self.visible, self.infrared)[None])[0][0]

        def without_nms() -> np.ndarray:
            rows = output()
            return rows[rows[:, 4] > 0]

        def with_nms() -> tuple:
            columns = output()
            return kept(columns.T, columns[4:-1].T, confidence, box_columns=[0, 1, 2, 3, -1])

        if output().shape == (300, 7):
            assert np.isfinite(without_nms()).all()
            return without_nms
        # Rounded scores tie, so this lets at most 500 through.
        confidence = float(np.sort(output()[4:-1], axis=None)[-CANDIDATES - 1])
        assert len(with_nms()[0])
        return with_nms

    @torch.no_grad()
    def compiled(self, batch: int) -> Callable[[], object]:
        """Our modules under torch.compile with CUDA graphs, in float16, with the same selection."""
        from ivyolo.inference.engine import Limits, Output, select

        device = self.options.device
        model = peers.Stacked(self.checkpoint.model).to(device, memory_format=torch.channels_last)
        limits = Limits(self.confidence, 0.5, 300)

        @torch.compile(mode="reduce-overhead", dynamic=False)
        def network(packed: Tensor) -> tuple[Tensor, Tensor]:
            with torch.autocast(device.type, torch.float16):
                boxes, scores = model(packed.permute(0, 3, 1, 2) / 255)
            return boxes, scores.float()

        @torch.no_grad()
        def call() -> tuple:
            packed = np.stack([pack(self.visible, self.infrared) for _ in range(batch)])
            with ops.use_backend("reference"), torch._inductor.config.patch(freezing=True):
                boxes, scores = network(torch.from_numpy(packed).to(device))
            output = Output(scores, lambda rows: boxes.take_along_dim(rows[..., None], dim=1))
            return select(output, limits).cpu()

        found = call()
        real = found.labels[0] >= 0
        self.check([column[0][real] for column in found[:3]], "bfloat16")
        return call


def confidence_for(scores: Tensor) -> float:
    return scores.flatten().topk(CANDIDATES).values[-1].item()


def kept(
    boxes: np.ndarray, scores: np.ndarray, confidence: float, box_columns: object = slice(None)
) -> tuple[Tensor, Tensor, Tensor]:
    """A peer's boxes, scores and labels after NMS."""
    anchors, labels = np.divmod(np.flatnonzero(scores > confidence), scores.shape[1])
    columns = boxes[anchors][:, box_columns], scores[anchors, labels], labels
    boxes, scores, labels = map(torch.from_numpy, columns)
    rows = ops.nms_rotated(boxes, scores, 0.5, labels)[:300]
    return boxes[rows], scores[rows], labels[rows]


def precisions() -> list[str]:
    dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.uint8}
    return [
        name for name, dtype in dtypes.items() if name == "float32" or _cpu_conv.supports(dtype)
    ]


def like_for_like(options: Options, suffix: str = "") -> Iterator[Race]:
    """Each precision beside the same one, and then our fastest beside the peers' default."""
    problem = Problem(options)
    has_openvino = not options.quick and peers.optional("openvino") and peers.optional("nncf")
    calls = {}
    for precision in precisions():
        calls[precision] = contenders = {OURS: problem.ours(precision)}
        if has_openvino:
            if peers.optional("ultralytics"):
                contenders |= {title: problem.yolo(y, precision) for y, title in YOLOS.items()}
            contenders[IN_OPENVINO] = problem.in_runtime(IN_OPENVINO, precision)
        # ONNX Runtime cannot be kept from AVX-512.
        if precision == "float32" and not (suffix or options.quick):
            contenders[IN_ONNX_RUNTIME] = problem.in_runtime(IN_ONNX_RUNTIME, precision)
        yield Race(precision + suffix, contenders, rounds=21)
    if {"bfloat16", "int8"} <= calls.keys():
        contenders = calls["bfloat16"] | {OURS: calls["int8"][OURS]}
        yield Race("ours in int8, the peers in bfloat16", contenders, rounds=21)


def other_shape(
    options: Options, row: str, batch: int = 1, count: int = 0, **settings: object
) -> Iterator[Race]:
    """In each floating-point precision, beside our own network in OpenVINO."""
    problem = Problem(options, **settings)
    with threads(count or torch.get_num_threads()):
        for precision in precisions():
            contenders = {OURS: problem.ours(precision, batch)}
            if precision != "int8" and peers.optional("openvino"):
                contenders[IN_OPENVINO] = problem.in_runtime(IN_OPENVINO, precision, batch)
            yield Race(f"{row}, {precision}", contenders, rounds=7)


def pretrained_backbone(options: Options) -> Iterator[Race]:
    problem, default = Problem(options, "pretrained"), Problem(options)
    for precision in precisions():
        contenders = {
            OURS: problem.ours(precision),
            "ivyolo, for comparison": default.ours(precision),
        }
        yield Race(f"pretrained backbone against scale n, {precision}", contenders)


def beside_a_busy_process(options: Options) -> Iterator[Race]:
    problem = Problem(options)
    precision = precisions()[min(1, len(precisions()) - 1)]
    call, other_call = problem.ours(precision), problem.ours(precision)

    def on_one_thread() -> None:
        with threads(1):
            other_call()

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            contenders = {OURS: call, "ivyolo, for comparison": on_one_thread}
            yield Race(
                f"beside a busy process against one thread, {precision}", contenders, rounds=31
            )
        finally:
            busy.kill()


def on_a_gpu(options: Options, batch: int, compiled: bool) -> Iterator[Race]:
    problem = Problem(options)
    contenders = {OURS: problem.ours("float16", batch)}
    if compiled:
        contenders["torch.compile with CUDA graphs"] = problem.compiled(batch)
    yield Race(f"batch {batch}, float16", contenders)


def entries(options: Options) -> Iterator[Entry]:
    def entry(table: str, name: str, races: Callable, **settings: object) -> Entry:
        return Entry(table, name, functools.partial(races, options, **settings))

    if options.device.type == "cuda":
        # Compiling the peer takes minutes, so our own figures are printed first.
        for compiled in (False, True):
            for batch in (1, 32):
                races = functools.partial(on_a_gpu, options, batch, compiled)
                name = f"batch {batch}" + " beside torch.compile" * compiled
                yield Entry(
                    "detector", name, races, headline=not compiled or batch == 1, slow=compiled
                )
        return
    yield Entry("detector", "scale n", functools.partial(like_for_like, options), headline=True)
    capped = functools.partial(like_for_like, options, ", all capped at AVX2")
    yield Entry("detector", "AVX2", capped, environment=AVX2)
    for width in (320, 1280):
        row = f"{width} x {width * 4 // 5}"
        yield entry("shapes", row, other_shape, row=row, width=width)
    for network in ("s", "m"):
        yield entry("shapes", network, other_shape, row=f"scale {network}", network=network)
    yield entry("shapes", "batch 32", other_shape, row="batch 32", batch=32)
    yield entry("shapes", "one thread", other_shape, row="one thread", count=1)
    yield entry("shapes", "pretrained", pretrained_backbone)
    yield entry("shapes", "busy", beside_a_busy_process)
