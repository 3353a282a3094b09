"""What is built on this machine, and whether each kernel agrees with its reference here."""

import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ivyolo import ops
from ivyolo.ops import _native
from ivyolo.ops.anchors import anchor_points
from ivyolo.ops.folded_conv import FoldedConv
from ivyolo.ops.norm import norm_silu

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}

Check = tuple[str, Callable[..., Any], tuple[Tensor, ...]]


def layer_checks(
    device: torch.device,
    dtype: torch.dtype,
    layout: torch.memory_format,
    size: tuple[int, int] = (9, 11),
) -> list[Check]:
    """A call of each layer op, with the tensors to differentiate it by."""
    random = torch.Generator().manual_seed(0)
    maps = torch.randn(3, 2, 96, *size, generator=random).to(device, dtype)
    a, b, c = (x.contiguous(memory_format=layout) for x in maps)
    weights, *gates = (torch.rand(n, generator=random).to(device) for n in (2, 12, 12, 12, 12))
    norm = torch.nn.BatchNorm2d(96).to(device, torch.promote_types(dtype, torch.float32))
    kernel = (torch.randn(96, 112, 3, 3, generator=random) / 32).to(device, dtype)

    def convolve() -> Tensor:
        return FoldedConv(kernel, gates[0].repeat(8), stride=1)(a, b[:, 16:32], residual=c)

    return [
        ("weighted_fusion", lambda *t: ops.weighted_fusion(t[:2], t[2]), (a, b, weights)),
        ("cross_fusion", ops.cross_fusion, (a, b, c, weights)),
        ("pyramid_max_pool", ops.pyramid_max_pool, (a,)),
        ("shuffle_attention", lambda *t: ops.shuffle_attention(*t, groups=4), (a, *gates)),  # type: ignore[misc]
        ("batch norm with SiLU", lambda x: norm_silu(x, norm), (a,)),
        ("convolution for inference", convolve, ()),
    ]


def _box_checks(device: torch.device) -> list[Check]:
    random = torch.Generator().manual_seed(0)
    unit = torch.rand(2, 340, 8, generator=random).to(device)
    boxes = unit[..., :5] * unit.new_tensor([64, 64, 20, 20, 6]) + unit.new_tensor([0, 0, 4, 4, 0])
    scores, labels = unit[..., 5], (unit[..., 6] * 3).long()
    strides = 4, 8, 16, 32
    centres = anchor_points((64, 64), strides, device)[:, :2].expand(2, -1, -1)
    predicted = torch.cat((centres, boxes[..., 2:]), dim=-1)
    limits: dict[str, Any] = {"score_threshold": 0.2, "max_detections": 50}
    targets = boxes[:, :9], labels[:, :9] - 1, (64, 64), strides
    return [
        ("box_iou_rotated", lambda: ops.box_iou_rotated(boxes[0], boxes[1]), ()),
        (
            "paired_box_iou_rotated",
            ops.paired_box_iou_rotated,
            (boxes[0], boxes[0] + unit[1, :, :5]),
        ),
        ("nms_rotated", lambda: ops.nms_rotated(boxes[0], scores[0], 0.3, labels[0]), ()),
        ("nms_rotated_padded", lambda: ops.nms_rotated_padded(boxes, scores, 0.3, **limits), ()),
        ("assign_labels", lambda: ops.assign_labels(unit[..., 5:], predicted, *targets), ()),
    ]


def results_of(function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> list[Tensor]:
    """The outputs, then the gradients of half their squares."""
    inputs = tuple(tensor.detach().requires_grad_() for tensor in inputs)
    outputs = tree_leaves(function(*inputs))
    grads = torch.autograd.grad(outputs, inputs, [o.detach() for o in outputs]) if inputs else ()
    return [*outputs, *grads]


def _fault(
    function: Callable[..., Any], inputs: tuple[Tensor, ...], tolerance: float
) -> str | None:
    try:
        with ops.use_backend("fused"):
            fused = results_of(function, inputs)
    except Exception as error:  # a kernel that does not compile is what this is here to report
        return f"{type(error).__name__}: {error}"
    with ops.use_backend("reference"):
        expected = results_of(function, inputs)
    for ours, theirs in zip(fused, expected, strict=True):
        error_size = (
            (ours.double() - theirs.double()).abs().max() if ours.shape == theirs.shape else 1e9
        )
        allowed = tolerance * theirs.abs().max() if theirs.is_floating_point() else 0
        if not error_size <= allowed:
            return f"differs from the reference by {float(error_size):.3g}"
    return None


def _verdicts(device: torch.device, families: set[str]) -> Iterator[tuple[str, str | None]]:
    if families & {"cpu", "triton"}:
        faults: dict[str, str | None] = {}
        for dtype, tolerance in _TOLERANCES.items():
            for layout in (torch.contiguous_format, torch.channels_last):
                for name, *check in layer_checks(device, dtype, layout):
                    fault = _fault(*check, tolerance)  # type: ignore[arg-type, call-arg]
                    faults[name] = faults.get(name) or (fault and f"{dtype}, {layout}: {fault}")
        yield from faults.items()
    if families & {"cpu", "cuda"}:
        for name, function, inputs in _box_checks(device):
            yield name, _fault(function, inputs, _TOLERANCES[torch.float32])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def examine() -> bool:
    """Print the findings. False if a kernel that is there gives a wrong result."""
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("ivyolo", "torch", "triton", "onnxscript", "onnxruntime"):
        print(f"{package} {_version(package)}")
    capability = torch.backends.cpu.get_cpu_capability()
    titles = {torch.device("cpu"): f"{capability}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        titles[torch.device("cuda", index)] = torch.cuda.get_device_name(index)
    if len(titles) == 1:
        built = "not built" if _native.problem("cuda") else "built"
        print(f"No CUDA device. The CUDA extension is {built}; no GPU kernel is checked.")

    healthy = True
    for device, title in titles.items():
        print(f"\n{device}: {title}")
        wanted: tuple[_native.Family, ...] = (
            ("cpu",) if device.type == "cpu" else ("triton", "cuda")
        )
        problems = {family: _native.problem(family, device.index) for family in wanted}
        for problem in filter(None, problems.values()):
            print(f"  MISSING  {problem}. Until then ivyolo works, but more slowly.")
        for name, fault in _verdicts(device, {f for f in wanted if not problems[f]}):
            print(f"  FAILED   {name}: {fault}" if fault else f"  ok       {name}")
            healthy &= not fault
    return healthy
