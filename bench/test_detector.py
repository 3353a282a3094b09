"""Scale n with rotated boxes at 640 x 512, from arrays to boxes."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from bench import peers
from ivyolo import Detector, ops
from ivyolo.cli.demo_scenes import make_scene
from ivyolo.imaging.images import write_image
from ivyolo.imaging.preparation import pack
from ivyolo.inference.engine import Limits, select
from ivyolo.inference.export import export_onnx
from ivyolo.model.checkpoint import Checkpoint

CANDIDATES = 500  # each detector's confidence is set to let this many through


@pytest.fixture(scope="module")
def pair():
    return make_scene(np.random.default_rng(0), (640, 512))[:2]


@pytest.fixture(scope="module")
def images(pair):
    return torch.from_numpy(pack(*pair)).permute(2, 0, 1)[None] / 255


@pytest.fixture(scope="module")
def model(images):
    torch.manual_seed(0)
    return peers.ours(images)


@pytest.fixture(scope="module")
def scores(model, images):
    with torch.no_grad(), ops.use_backend("reference"):
        return model(images[:, :3], images[:, 3:]).class_logits.sigmoid()


@pytest.fixture(scope="module")
def weights(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "net.safetensors"
    Checkpoint(model).save(path)
    return path


def confidence_for(scores):
    return scores.flatten().topk(CANDIDATES).values[-1].item()


def assert_near(scores, expected):
    """An untrained network magnifies rounding, far more than a trained one."""
    assert (scores.cpu().logit() - expected.logit()).abs().mean() < 0.5 * expected.logit().diff(
        dim=1
    ).abs().mean()


def row_for(batch, precision):
    return f"batch {batch}, {'default precision' if precision == 'auto' else precision}"


def batches(test):
    return pytest.mark.parametrize("batch", [1, 32])(test)


@batches
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_ours(precision, batch, model, pair, scores, device, race):
    detector, confidence = Detector(model, 640, device, precision), confidence_for(scores)
    lists = [[image] * batch for image in pair]
    for found in detector(*lists, confidence):
        assert found.scores[0] == pytest.approx(scores.max().item(), rel=0.5)
    race(
        "detector",
        row_for(batch, precision),
        "ivyolo",
        lambda: detector(*lists, confidence),
        budget=2,
    )


@pytest.mark.parametrize("precision", ["auto", "float32"])
@pytest.mark.parametrize("stage", ["preparation", "network", "decoding and NMS"])
@torch.no_grad()
def test_stages(stage, precision, model, pair, scores, device, race):
    """On a GPU these run outside the graph, so their sum is more than the whole."""
    engine = Detector(model, 640, device, precision).engine
    prepared = engine.prepare(torch.from_numpy(pack(*pair))[None].to(device))
    output = engine.network(prepared)
    assert_near(output.scores, scores)
    calls = {
        "preparation": lambda: engine.prepare(torch.from_numpy(pack(*pair))[None].to(device)),
        "network": lambda: engine.network(prepared),
        "decoding and NMS": lambda: select(output, limits),
    }
    limits = Limits(confidence_for(scores), 0.5, 300)
    dtype = str(engine.dtype).removeprefix("torch.")
    race("detector", f"{stage} alone, batch 1, {dtype}", "ivyolo", calls[stage], budget=1)


@pytest.mark.parametrize("precision", ["auto", "float32"])
@torch.no_grad()
def test_eager_reference_network(precision, images, scores, device, race):
    torch.manual_seed(0)
    network = peers.ours(images).to(device, memory_format=torch.channels_last)
    inputs = [
        x.to(device).contiguous(memory_format=torch.channels_last) for x in images.split(3, 1)
    ]
    with ops.use_backend("reference"):
        assert_near(network(*inputs).class_logits.sigmoid(), scores)
        race("detector", row_for(1, precision), "eager network", lambda: network(*inputs), budget=2)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_onnx_runtime(precision, weights, images, scores, race):
    onnxruntime = pytest.importorskip("onnxruntime")
    if not (path := weights.with_suffix(".onnx")).exists():
        export_onnx(weights, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for name, size in (("batch", 1), ("32*rows", 512), ("32*columns", 640)):
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    inputs = {"visible": images[:, :3].numpy().copy(), "infrared": images[:, 3:].numpy().copy()}
    np.testing.assert_allclose(session.run(None, inputs)[1], scores, atol=1e-3)
    race(
        "detector",
        row_for(1, precision),
        "ONNX Runtime",
        lambda: session.run(None, inputs),
        budget=2,
    )


@batches
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_ultralytics(precision, batch, ultralytics, pair, images, device, race):
    """One camera on a CPU, where it has only float32, and the two stacked on a GPU."""
    on_gpu = device.type == "cuda"
    yolo = ultralytics.YOLO("yolov8n-obb.yaml")
    yolo.model = peers.yolov8n_obb(ultralytics, images[:, : 3 + on_gpu])
    with torch.no_grad():
        confidence = confidence_for(yolo.model(images[:, : 3 + on_gpu])[0][:, 4:-1])
    sources = [pack(*pair) if on_gpu else np.ascontiguousarray(pair[0][..., ::-1])] * batch
    options = {"imgsz": (512, 640), "conf": confidence, "device": str(device), "verbose": False}
    options["quantize"] = 16 if on_gpu and precision == "auto" else None
    assert all(len(result.obb) for result in yolo.predict(sources, **options))
    race(
        "detector",
        row_for(batch, precision),
        "YOLOv8n-obb",
        lambda: yolo.predict(sources, **options),
        budget=2,
    )


def folders_of(pair, count, root):
    for camera, image in zip(("visible", "infrared"), pair, strict=True):
        (root / camera).mkdir(parents=True)
        write_image(first := root / camera / "0.jpg", image)
        for index in range(1, count):
            first.with_stem(str(index)).hardlink_to(first)
    return [f"--{camera}={root / camera}" for camera in ("visible", "infrared")]


@pytest.mark.parametrize(("count", "side"), [(300, 640), (1000, 64), (10_000, 64)])
def test_predict_command(count, side, weights, tmp_path, race):
    pair = make_scene(np.random.default_rng(0), (side, side * 4 // 5))[:2]
    code = (
        "import atexit, re; from ivyolo.cli import main; status = open('/proc/self/status');"
        r" atexit.register(lambda: print(re.search(r'VmHWM:\s*(\d+)', status.read())[1])); main()"
    )
    command = [sys.executable, "-c", code, "predict", weights, *folders_of(pair, count, tmp_path)]
    peaks, notes = [], {}

    def call():
        options = [f"--out={tmp_path / str(len(peaks))}", f"--image-size={side}", "--device=cpu"]
        printed = subprocess.check_output([*command, *options], text=True)
        assert f"in {count} frames" in printed
        peaks.append(int(printed.split()[-1]) / 1e3)
        notes["peak MB"] = peaks[-1]

    race(
        "commands",
        f"`predict` with pictures, {count:,} pairs of {side} pixels",
        "ivyolo",
        call,
        notes=notes,
    )
