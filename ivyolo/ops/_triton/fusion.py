"""Weighted and cross fusion. With w = relu(weights), and (v, i) those of the two cameras,

    weighted: out = sum(w[k] * inputs[k]) / (sum(w) + eps)
    cross:    visible_out = (v * visible + i * top_down) * v / ((v + i) * v + eps)

and infrared_out likewise. Each is one flat pass. The backward pass also leaves each block's dot
products of the gradient with the inputs, and one small kernel makes the weights' gradient of those.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._triton.common import launch, load

_BLOCK = 2048  # with 8 warps: one 16-byte access per thread and tensor in 16 bits, two in float32
_WARPS = 8
_DOT_ROWS = 512  # blocks' dot products that are added up at a time


@triton.jit
def _block(size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return offsets, offsets < size


@triton.jit
def _weight(weights: tl.tensor, index: tl.constexpr) -> tl.tensor:
    weight = tl.load(weights + index)
    return tl.where(weight < 0, 0.0, weight)


@triton.jit
def _total(weights: tl.tensor, COUNT: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    total = _weight(weights, 0) + EPS
    for i in tl.static_range(1, COUNT):
        total += _weight(weights, i)
    return total


@triton.jit
def _cross_shares(weights: tl.tensor, camera: tl.constexpr, EPS: tl.constexpr) -> tl.tuple:
    """The shares of a camera's map and of the top-down map in its blend, and their denominator."""
    camera_weight, other_weight = _weight(weights, camera), _weight(weights, 1 - camera)
    total = (camera_weight + other_weight) * camera_weight + EPS
    return camera_weight * camera_weight / total, camera_weight * other_weight / total, total


@triton.jit
def _weighted_kernel(
    out: tl.tensor,
    inputs: tl.tuple,
    weights: tl.tensor,
    size: tl.tensor,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets, mask = _block(size, BLOCK)
    total = _total(weights, len(inputs), EPS)
    result = _weight(weights, 0) / total * load(inputs[0] + offsets, mask)
    for i in tl.static_range(1, len(inputs)):
        result += _weight(weights, i) / total * load(inputs[i] + offsets, mask)
    tl.store(out + offsets, result, mask=mask)


@triton.jit
def _weighted_backward_kernel(
    dots: tl.tensor,
    grad: tl.tensor,
    inputs: tl.tuple,
    weights: tl.tensor,
    grad_inputs: tl.tuple,
    size: tl.tensor,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets, mask = _block(size, BLOCK)
    total = _total(weights, len(inputs), EPS)
    upstream = load(grad + offsets, mask)
    for i in tl.static_range(len(inputs)):
        dot = tl.sum(upstream * load(inputs[i] + offsets, mask))
        tl.store(grad_inputs[i] + offsets, _weight(weights, i) / total * upstream, mask=mask)
        tl.store(dots + tl.program_id(0).to(tl.int64) * 4 + i, dot)


@triton.jit
def _cross_kernel(
    weights: tl.tensor,
    inputs: tl.tuple,
    outs: tl.tuple,
    size: tl.tensor,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets, mask = _block(size, BLOCK)
    maps = load(inputs[0] + offsets, mask), load(inputs[1] + offsets, mask)
    top_down = load(inputs[2] + offsets, mask)
    for camera in tl.static_range(2):
        camera_share, top_down_share, _ = _cross_shares(weights, camera, EPS)
        tl.store(
            outs[camera] + offsets,
            camera_share * maps[camera] + top_down_share * top_down,
            mask=mask,
        )


@triton.jit
def _cross_backward_kernel(
    dots: tl.tensor,
    grads: tl.tuple,
    inputs: tl.tuple,
    weights: tl.tensor,
    grad_inputs: tl.tuple,
    size: tl.tensor,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets, mask = _block(size, BLOCK)
    top_down = load(inputs[2] + offsets, mask)
    grad_top_down = tl.zeros_like(top_down)
    for camera in tl.static_range(2):
        camera_share, top_down_share, _ = _cross_shares(weights, camera, EPS)
        upstream = load(grads[camera] + offsets, mask)
        camera_dots = dots + tl.program_id(0).to(tl.int64) * 4 + 2 * camera
        tl.store(camera_dots, tl.sum(upstream * load(inputs[camera] + offsets, mask)))
        tl.store(camera_dots + 1, tl.sum(upstream * top_down))
        tl.store(grad_inputs[camera] + offsets, camera_share * upstream, mask=mask)
        grad_top_down += top_down_share * upstream
    tl.store(grad_inputs[2] + offsets, grad_top_down, mask=mask)


@triton.jit
def _pick(values: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, 4) == index, values, 0.0))


@triton.jit(do_not_specialize=["blocks"])
def _weight_gradient_kernel(
    grad_weights: tl.tensor,
    dots: tl.tensor,
    weights: tl.tensor,
    blocks: tl.tensor,
    COUNT: tl.constexpr,
    CROSS: tl.constexpr,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Add up ``dots`` [blocks, 4], and take them back through the normalisation and the ReLU."""
    term = tl.arange(0, 4)
    sums = tl.zeros((ROWS, 4), dots.dtype.element_ty)
    first = tl.zeros((), tl.int64)
    while first < blocks:
        block = first + tl.arange(0, ROWS)[:, None]
        sums += load(dots + block * 4 + term, (block < blocks) & (term < (4 if CROSS else COUNT)))
        first += ROWS
    dot = tl.sum(sums, axis=0)

    weight = load(weights + term, term < COUNT)
    weight = tl.where(weight < 0, 0.0, weight)
    if CROSS:
        # A camera's blend is a weighted fusion by its weight squared and the weights' product.
        gradient = tl.zeros_like(dot)
        for camera in tl.static_range(2):
            camera_share, top_down_share, total = _cross_shares(weights, camera, EPS)
            camera_dot, top_down_dot = _pick(dot, 2 * camera), _pick(dot, 2 * camera + 1)
            mean = camera_share * camera_dot + top_down_share * top_down_dot
            grad_square, grad_product = (camera_dot - mean) / total, (top_down_dot - mean) / total
            camera_weight, other_weight = _weight(weights, camera), _weight(weights, 1 - camera)
            grad_camera_weight = 2 * camera_weight * grad_square + other_weight * grad_product
            gradient += tl.where(term == camera, grad_camera_weight, camera_weight * grad_product)
    else:
        total = tl.sum(weight) + EPS
        gradient = (dot - tl.sum(weight * dot) / total) / total
    tl.store(grad_weights + term, tl.where(weight == 0, 0.0, gradient), mask=term < COUNT)


def _sweep(
    kernel: triton.JITFunction, size: int, eps: float, **tensors: Tensor | tuple[Tensor, ...]
) -> None:
    programs = triton.cdiv(size, _BLOCK)
    launch(kernel, programs, **tensors, size=size, EPS=eps, BLOCK=_BLOCK, num_warps=_WARPS)


def _empty_dots(size: int, weights: Tensor) -> Tensor:
    return torch.empty((triton.cdiv(size, _BLOCK), 4), dtype=weights.dtype, device=weights.device)


def _weight_gradient(
    *, dots: Tensor, weights: Tensor, grad_weights: Tensor, cross: bool, eps: float
) -> None:
    launch(
        _weight_gradient_kernel,
        1,
        grad_weights=grad_weights,
        dots=dots,
        weights=weights,
        blocks=len(dots),
        COUNT=len(weights),
        CROSS=cross,
        EPS=eps,
        ROWS=_DOT_ROWS,
    )


def weighted_fusion(*, inputs: Sequence[Tensor], weights: Tensor, out: Tensor, eps: float) -> None:
    _sweep(_weighted_kernel, out.numel(), eps, out=out, inputs=tuple(inputs), weights=weights)


def weighted_fusion_backward(
    *,
    grad: Tensor,
    inputs: Sequence[Tensor],
    weights: Tensor,
    grad_inputs: Sequence[Tensor],
    grad_weights: Tensor,
    eps: float,
) -> None:
    dots = _empty_dots(grad.numel(), weights)
    _sweep(
        _weighted_backward_kernel,
        grad.numel(),
        eps,
        dots=dots,
        grad=grad,
        inputs=tuple(inputs),
        weights=weights,
        grad_inputs=tuple(grad_inputs),
    )
    _weight_gradient(dots=dots, weights=weights, grad_weights=grad_weights, cross=False, eps=eps)


def cross_fusion(
    *, inputs: Sequence[Tensor], weights: Tensor, outs: Sequence[Tensor], eps: float
) -> None:
    size = outs[0].numel()
    _sweep(_cross_kernel, size, eps, weights=weights, inputs=tuple(inputs), outs=tuple(outs))


def cross_fusion_backward(
    *,
    grads: Sequence[Tensor],
    inputs: Sequence[Tensor],
    weights: Tensor,
    grad_inputs: Sequence[Tensor],
    grad_weights: Tensor,
    eps: float,
) -> None:
    dots = _empty_dots(grads[0].numel(), weights)
    _sweep(
        _cross_backward_kernel,
        grads[0].numel(),
        eps,
        dots=dots,
        grads=tuple(grads),
        inputs=tuple(inputs),
        weights=weights,
        grad_inputs=tuple(grad_inputs),
    )
    _weight_gradient(dots=dots, weights=weights, grad_weights=grad_weights, cross=True, eps=eps)
