"""Weighted and cross fusion: flat passes, and one small kernel for the weights' gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._triton.common import launch, load

_BLOCK = 2048  # with 8 warps: one 16-byte access per thread and tensor in 16 bits, two in float32
_WARPS = 8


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
    """One bracket's shares of its own map and of the top-down map, and its denominator."""
    own, other = _weight(weights, camera), _weight(weights, 1 - camera)
    total = (own + other) * own + EPS
    return own * own / total, own * other / total, total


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
        own, shared, _ = _cross_shares(weights, camera, EPS)
        tl.store(outs[camera] + offsets, own * maps[camera] + shared * top_down, mask=mask)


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
        own, shared, _ = _cross_shares(weights, camera, EPS)
        upstream = load(grads[camera] + offsets, mask)
        own_dots = dots + tl.program_id(0).to(tl.int64) * 4 + 2 * camera
        tl.store(own_dots, tl.sum(upstream * load(inputs[camera] + offsets, mask)))
        tl.store(own_dots + 1, tl.sum(upstream * top_down))
        tl.store(grad_inputs[camera] + offsets, own * upstream, mask=mask)
        grad_top_down += shared * upstream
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
) -> None:
    """Add up ``dots`` [blocks, 4], and take them back through the normalisation and the ReLU."""
    term = tl.arange(0, 4)
    sums = tl.zeros((512, 4), dots.dtype.element_ty)
    first = tl.zeros((), tl.int64)
    while first < blocks:
        block = first + tl.arange(0, 512)[:, None]
        sums += load(dots + block * 4 + term, (block < blocks) & (term < (4 if CROSS else COUNT)))
        first += 512
    dot = tl.sum(sums, axis=0)

    weight = load(weights + term, term < COUNT)
    weight = tl.where(weight < 0, 0.0, weight)
    if CROSS:
        # Each bracket is a fusion by (own * own, own * other).
        gradient = tl.zeros_like(dot)
        for camera in tl.static_range(2):
            own, shared, total = _cross_shares(weights, camera, EPS)
            own_dot, shared_dot = _pick(dot, 2 * camera), _pick(dot, 2 * camera + 1)
            mean = own * own_dot + shared * shared_dot
            by_square, by_product = (own_dot - mean) / total, (shared_dot - mean) / total
            own_weight, other_weight = _weight(weights, camera), _weight(weights, 1 - camera)
            by_own = 2 * own_weight * by_square + other_weight * by_product
            gradient += tl.where(term == camera, by_own, own_weight * by_product)
    else:
        total = tl.sum(weight) + EPS
        gradient = (dot - tl.sum(weight * dot) / total) / total
    tl.store(grad_weights + term, tl.where(weight == 0, 0.0, gradient), mask=term < COUNT)


def _sweep(kernel: triton.JITFunction, size: int, eps: float, *arguments: Any) -> None:
    programs = triton.cdiv(size, _BLOCK)
    launch(kernel, programs, *arguments, size, eps, _BLOCK, num_warps=_WARPS)


def _backward(
    kernel: triton.JITFunction,
    grad: Tensor | tuple[Tensor, ...],
    inputs: Sequence[Tensor],
    weights: Tensor,
    grad_inputs: Sequence[Tensor],
    grad_weights: Tensor,
    eps: float,
) -> None:
    size = inputs[0].numel()
    blocks = triton.cdiv(size, _BLOCK)
    dots = torch.empty((blocks, 4), dtype=weights.dtype, device=weights.device)
    _sweep(kernel, size, eps, dots, grad, tuple(inputs), weights, tuple(grad_inputs))
    cross = kernel is _cross_backward_kernel
    launch(
        _weight_gradient_kernel, 1, grad_weights, dots, weights, blocks, len(weights), cross, eps
    )


def weighted_fusion(inputs: Sequence[Tensor], weights: Tensor, out: Tensor, eps: float) -> None:
    _sweep(_weighted_kernel, out.numel(), eps, out, tuple(inputs), weights)


def weighted_fusion_backward(
    grad: Tensor,
    inputs: Sequence[Tensor],
    weights: Tensor,
    grad_inputs: Sequence[Tensor],
    grad_weights: Tensor,
    eps: float,
) -> None:
    _backward(_weighted_backward_kernel, grad, inputs, weights, grad_inputs, grad_weights, eps)


def cross_fusion(
    inputs: Sequence[Tensor], weights: Tensor, outs: Sequence[Tensor], eps: float
) -> None:
    _sweep(_cross_kernel, outs[0].numel(), eps, weights, tuple(inputs), tuple(outs))


def cross_fusion_backward(
    grads: Sequence[Tensor],
    inputs: Sequence[Tensor],
    weights: Tensor,
    grad_inputs: Sequence[Tensor],
    grad_weights: Tensor,
    eps: float,
) -> None:
    _backward(_cross_backward_kernel, tuple(grads), inputs, weights, grad_inputs, grad_weights, eps)
