"""The ops as citizens of torch: registration, compilation, autocast, export and errors."""

import contextlib
import functools
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ivyolo import ops
from ivyolo.ops import _backend, _native
from tests.ops.scenes import clustered

LAST = torch.channels_last
LIMITS = {"score_threshold": 0.1, "max_detections": 7}


def calls(device, layout=torch.contiguous_format):
    def leaf(tensor):
        return tensor.to(device).requires_grad_()

    a, b, c = (leaf(torch.randn(2, 8, 3, 5).contiguous(memory_format=layout)) for _ in range(3))
    boxes, scores = clustered(40, 50).to(device), torch.rand(40, device=device)
    labels = torch.randint(2, (40,), device=device)
    picking = (
        scores.view(1, 20, 2),
        boxes[None, :20],
        boxes[None, 20:],
        labels[None, :20],
        [16, 16],
        [4, 8],
        3,
    )
    return {
        "weighted_fusion": (([a, b, c], leaf(torch.rand(3))), {}),
        "cross_fusion": ((a, b, c, leaf(torch.rand(2))), {}),
        "pyramid_max_pool": ((a,), {}),
        "shuffle_attention": ((a, *(leaf(torch.randn(2)) for _ in range(4)), 2), {}),
        "box_iou_rotated": ((boxes, boxes[:9]), {}),
        "paired_box_iou_rotated": ((leaf(boxes + 1), leaf(boxes * 1)), {}),
        "nms_rotated": ((boxes, scores, 0.5, labels), {}),
        "nms_rotated_padded": ((boxes.view(2, 20, 5), scores.view(2, 20), 0.5), LIMITS),
        "_pick_anchors": (picking, {}),
    }


NAMES = list(calls("cpu"))
PUBLIC = [name for name in NAMES if not name.startswith("_")]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.names.append(op.name())
        return op(*arguments, **options or {})


class UserNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fuse, self.pool, self.blend = (
            ops.BiFusion(16),
            ops.ShuffleSPP(16, 16),
            ops.WeightedFusion(2),
        )

    def forward(self, a, b):
        return self.blend([self.pool(self.fuse(a, b)), a])


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name, device):
    for layout in (torch.contiguous_format, LAST) if name in NAMES[:4] else (LAST,):
        arguments, options = calls(device, layout)[name]
        results = torch.library.opcheck(getattr(torch.ops.ivyolo, name).default, arguments, options)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", PUBLIC)
def test_compile_with_no_graph_break(name, device):
    arguments, options = calls(device)[name]
    function = getattr(ops, name)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with Recorder() as eager:
        expected = function(*arguments, **options)
    assert f"ivyolo::{name}" in eager.names
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(compiled(*arguments, **options), expected)
    assert any(event.name == f"ivyolo::{name}" for event in profile.events())


def test_layers_train_under_inductor(device):
    model = UserNetwork().to(device, memory_format=LAST)
    maps = [torch.randn(2, 16, 6, 5, device=device).contiguous(memory_format=LAST) for _ in "ab"]
    results = []
    for forward in (model, torch.compile(model, fullgraph=True)):
        out = forward(*maps)
        results.append([out, *torch.autograd.grad(out.square().mean(), model.parameters())])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3 if device.type == "cuda" else 1e-5)


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_layers_and_boxes_under_autocast(backend, device):
    model, maps = UserNetwork().to(device), torch.randn(2, 2, 16, 6, 5, device=device)
    boxes, expected = clustered(20).to(device), model(*maps)
    with ops.use_backend(backend):
        with torch.autocast(device.type, torch.bfloat16):
            out, iou = model(*maps), ops.box_iou_rotated(boxes, boxes)
        assert torch.equal(iou, ops.box_iou_rotated(boxes, boxes))
    out.sum().backward()
    assert all(
        p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters()
    )
    torch.testing.assert_close(out, expected, atol=0.1, rtol=0.05)


def test_a_users_network_exports(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, maps = UserNetwork().eval(), tuple(torch.randn(2, 2, 16, 6, 5))
    program = torch.export.export(model, maps)
    assert "ivyolo" not in program.graph_module.code
    torch.testing.assert_close(program.module()(*maps), model(*maps))
    torch.onnx.export(model, maps, tmp_path / "net.onnx", input_names=["a", "b"], verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (out,) = session.run(None, {"a": maps[0].numpy(), "b": maps[1].numpy()})
    torch.testing.assert_close(torch.from_numpy(out), model(*maps))


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("name", NAMES[:4])
def test_dense_maps_are_not_copied(name, layout):
    arguments, _ = calls("cpu", layout)[name]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        getattr(ops, name)(*arguments)
    assert not any(event.name == "aten::copy_" for event in profile.events())


@pytest.mark.parametrize("home", [ops, torch.ops.ivyolo])
@pytest.mark.parametrize("name", [*NAMES[:4], "paired_box_iou_rotated"])
def test_func_grad_and_vmap_agree_with_autograd(home, name):
    (first, *rest), _ = calls("cpu", LAST)[name]

    def loss(x):
        results = getattr(home, name)([x, *first[1:]] if isinstance(first, list) else x, *rest)
        return sum(result.square().sum() for result in tree_leaves(results))

    x = first[0] if isinstance(first, list) else first
    (expected,) = torch.autograd.grad(loss(x), x)
    torch.testing.assert_close(torch.func.grad(loss)(x), expected)
    each = torch.vmap(torch.func.grad(loss))(torch.stack((x, x)))
    torch.testing.assert_close(each[1], expected)


def test_box_ops_with_no_gradient_run_inside_func_grad():
    boxes, scores = clustered(40, 50), torch.rand(40)

    def loss(scores):
        kept = ops.nms_rotated(boxes, scores, 0.5)
        return (scores * ops.box_iou_rotated(boxes, boxes).sum(1))[kept].sum()

    (expected,) = torch.autograd.grad(loss(scores.requires_grad_()), scores)
    torch.testing.assert_close(torch.func.grad(loss)(scores), expected)


def test_layers_print_their_settings():
    printed = repr(UserNetwork())
    for settings in ("WeightedFusion(2, eps=0.0001)", "kernel_size=5", "(16, groups=8, eps=1e-05)"):
        assert settings in printed
    assert "eps=0.5" in repr(ops.BiFusion(4, eps=0.5))


def test_a_second_derivative_is_refused_not_wrong():
    x = torch.randn(1, 2, 3, 3, requires_grad=True)
    (grad,) = torch.autograd.grad(ops.pyramid_max_pool(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


X, W, B, S = torch.zeros(1, 4, 2, 2), torch.ones(2), torch.ones(3, 5), torch.ones(3)


@pytest.mark.parametrize("home", [ops, ops.reference, torch.ops.ivyolo])
@pytest.mark.parametrize(
    ("name", "arguments", "named"),
    [
        ("weighted_fusion", ([X], W[:1]), "inputs"),
        ("weighted_fusion", ([X] * 5, torch.ones(5)), "inputs"),
        ("weighted_fusion", ([X, X[..., :1]], W), r"inputs\[1\] has shape"),
        ("weighted_fusion", ([X, X.double()], W), r"inputs\[1\] has dtype"),
        ("weighted_fusion", ([X.int(), X.int()], W), r"inputs\[0\] has dtype"),
        ("weighted_fusion", ([X, X], S), "weights has shape"),
        ("weighted_fusion", ([X, X], W.to("meta")), "weights is on"),
        ("weighted_fusion", ([X, X], W, -1.0), "eps"),
        ("cross_fusion", (X, X, X[0], W), "top_down"),
        ("cross_fusion", (X, X.half(), X, W), "infrared"),
        ("pyramid_max_pool", (X[0],), "x has shape"),
        ("pyramid_max_pool", (X, 4), "kernel_size"),
        ("pyramid_max_pool", (X, 2**40 + 1), "kernel_size"),
        ("shuffle_attention", (X, W, W, W, W, 3), "groups"),
        ("shuffle_attention", (X, W, W, W, W, 0), "groups"),
        ("shuffle_attention", (X, W, W, S, W, 1), "spatial_weight"),
        ("box_iou_rotated", (B[:, :4], B), "boxes1"),
        ("box_iou_rotated", (B[None], B), "boxes2"),
        ("box_iou_rotated", (B, B.double()), "boxes2 has dtype"),
        ("paired_box_iou_rotated", (B, B[:2]), "boxes2"),
        ("paired_box_iou_rotated", (B.long(), B), "boxes1"),
        ("nms_rotated", (B, W, 0.5), "scores"),
        ("nms_rotated", (B, S, 0.5, S), "labels has dtype"),
        ("nms_rotated", (B, S, float("nan")), "iou_threshold"),
    ],
)
def test_errors_name_the_argument(home, name, arguments, named):
    with pytest.raises((ValueError, TypeError), match=named):
        getattr(home, name)(*arguments)


def test_a_missing_extension_is_reported_once_and_fused_refuses(monkeypatch):
    monkeypatch.setattr(_native, "problem", lambda *_: "no kernels here")
    _backend._report_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="no kernels here") as caught, Recorder() as recorder:
        assert ops.pyramid_max_pool(X).shape[1] == 16 == ops.box_iou_rotated(B, B).numel() + 7
    assert len(caught) == 1
    assert not any(name.startswith("ivyolo") for name in recorder.names)
    with ops.use_backend("fused"), pytest.raises(RuntimeError, match="no kernels here"):
        ops.pyramid_max_pool(X)


@pytest.mark.parametrize("error", [RuntimeError("Failed to find C compiler"), KeyError("sm_999")])
def test_triton_that_imports_but_cannot_launch_is_reported_once(monkeypatch, error):
    common = pytest.importorskip("ivyolo.ops._triton.common")
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    assert _native.problem.__wrapped__("triton", 0) is None

    launches = []

    def fail(*arguments, **options):
        launches.append(arguments)
        raise error

    monkeypatch.setattr(common._empty_kernel, "run", fail)
    monkeypatch.setattr(_native, "problem", functools.cache(_native.problem.__wrapped__))
    _backend._report_once.cache_clear()
    gpu = torch.device("cuda", 0)
    with pytest.warns(RuntimeWarning, match=error.args[0]) as caught:
        assert not any(_backend._has_kernel(gpu, "triton", required=False) for _ in range(3))
    assert len(caught) == len(launches) == 1
    with pytest.raises(RuntimeError, match="needs a C compiler"):
        _backend._has_kernel(gpu, "triton", required=True)


def test_importing_the_ops_brings_little_else():
    heavy = (
        "cv2",
        "triton",
        "yaml",
        "safetensors",
        "rich",
        "matplotlib",
        "torch._dynamo",
        "ivyolo.model",
    )
    code = f"import sys, ivyolo.ops; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
