"""The torch functions that the plan knows, each as the graph nodes or the value that it gives.

A handler takes the function's own arguments, with a :class:`Value` in place of each feature map.
It raises :class:`Unsupported` for a use that the plan cannot express.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ivyolo.inference.plan.graph import Activation, FeatureMap, Filter, Value

_LARGEST_KERNEL = 15


class Unsupported(Exception):
    """The plan cannot express this, so it must run in torch."""


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _square(setting: int | Sequence[int]) -> int:
    """A setting that must be the same along both axes."""
    values = {setting} if isinstance(setting, int) else set(setting)
    _require(len(values) == 1)
    return values.pop()


def _new_map(like: Value, channels: int | None = None, stride: int = 1) -> FeatureMap:
    """The tracer names it."""
    height, width = like.size
    return FeatureMap("", channels or like.channels, -(-height // stride), -(-width // stride))


def _check_window(size: int, padding: Any, dilation: Any) -> None:
    _require(size % 2 == 1 and size <= _LARGEST_KERNEL and _square(dilation) == 1)
    _require(padding == "same" or (padding != "valid" and _square(padding) == size // 2))


def _conv2d(
    input: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Filter:
    _require(isinstance(weight, Tensor) and not isinstance(bias, Value))
    _check_window(_square(weight.shape[2:]), padding, dilation)
    _require(groups == 1 or groups == input.channels == len(weight))
    _require(weight.shape[1] * groups == input.channels)
    return Filter(
        kind="convolution" if groups == 1 else "depthwise",
        inputs=[input],
        weight=weight.detach().float(),
        bias=torch.zeros(len(weight)) if bias is None else bias.detach().float(),
        out=_new_map(input, len(weight), _square(stride)),
        stride=_square(stride),
    )


def _max_pool2d(
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Filter:
    size = _square(kernel_size)
    step = _square(stride or size)
    _check_window(size, padding, dilation)
    _require(not ceil_mode and not return_indices)
    window = torch.ones(input.channels, 1, size, size)
    out = _new_map(input, stride=step)
    return Filter("max_pool", [input], window, torch.zeros(input.channels), out, step)


def _batch_norm(
    input: Value,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Filter:
    if training or running_mean is None or running_var is None:
        raise Unsupported
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    node = Filter.weighted_sum([input], scale[:, None], _new_map(input))
    node.bias = (0 if bias is None else bias) - running_mean * scale
    return node


def _activation(name: Activation) -> Callable[..., Filter]:
    def handler(input: Value, inplace: bool = False) -> Filter:
        node = Filter.weighted_sum([input], torch.ones(1), _new_map(input))
        node.activation = name
        return node

    return handler


def _per_channel(constant: Any, like: Value) -> Tensor:
    """A number, or a tensor that varies only along the channels, as ``[channels]``."""
    _require(isinstance(constant, Tensor | int | float))
    tensor = torch.as_tensor(constant).detach().float()
    shape = (1,) * (4 - tensor.dim()) + tuple(tensor.shape)
    _require(shape in ((1, 1, 1, 1), (1, like.channels, 1, 1)))
    return tensor.flatten().expand(like.channels)


def _add(input: Any, other: Any, *, alpha: float = 1) -> Filter:
    terms = [(input, 1.0), (other, alpha)]
    maps = [term for term, _ in terms if isinstance(term, Value)]
    _require(len({(value.channels, value.size) for value in maps}) == 1)
    weights = [weight for term, weight in terms if isinstance(term, Value)]
    node = Filter.weighted_sum(maps, torch.tensor(weights), _new_map(maps[0]))
    for term, weight in terms:
        if not isinstance(term, Value):
            node.bias = _per_channel(term, maps[0]) * weight
    return node


def _sub(input: Any, other: Any, *, alpha: float = 1) -> Filter:
    return _add(input, other, alpha=-alpha)


def _mul(input: Any, other: Any) -> Filter:
    value, factor = (input, other) if isinstance(input, Value) else (other, input)
    return Filter.weighted_sum([value], _per_channel(factor, value)[:, None], _new_map(value))


def _div(input: Any, other: Any) -> Filter:
    _require(isinstance(input, Value))
    return _mul(input, 1 / _per_channel(other, input))


def _cat(tensors: Sequence[Any], dim: int = 0) -> Value:
    _require(dim in (1, -3) and all(isinstance(value, Value) for value in tensors))
    _require(len({value.size for value in tensors}) == 1)
    return Value(tuple(part for value in tensors for part in value.parts))


def _split(input: Value, split_size_or_sections: Any, dim: int = 0) -> tuple[Value, ...]:
    _require(dim in (1, -3))
    pieces = torch.arange(input.channels).split(split_size_or_sections)
    _require(all(len(piece) for piece in pieces))
    return tuple(input.narrow(int(piece[0]), len(piece)) for piece in pieces)


def _chunk(input: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    return _split(input, -(-input.channels // chunks), dim)


def _interpolate(
    input: Value, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any
) -> Value:
    height, width = input.size
    doubled = size in ((2 * height, 2 * width), [2 * height, 2 * width])
    _require(mode == "nearest" and (doubled or scale_factor in (2, (2, 2), [2, 2])))
    _require(not any(part.upsampled for part in input.parts))
    return Value(tuple(replace(part, upsampled=True) for part in input.parts))


def _unchanged(input: Value, **_: Any) -> Value:
    return input


def _to(input: Value, dtype: Any = torch.float32, **_: Any) -> Value:
    _require(dtype == torch.float32)
    return input


def _dropout(input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    _require(not training)
    return input


# By the function's name, without the underscores of operators and in-place forms.
HANDLERS: dict[str, Callable[..., Any]] = {
    "conv2d": _conv2d,
    "max_pool2d": _max_pool2d,
    "batch_norm": _batch_norm,
    "silu": _activation("silu"),
    "relu": _activation("relu"),
    **dict.fromkeys(("add", "radd", "iadd"), _add),
    **dict.fromkeys(("mul", "rmul", "imul"), _mul),
    **dict.fromkeys(("div", "truediv"), _div),
    "sub": _sub,
    "cat": _cat,
    "split": _split,
    "chunk": _chunk,
    "interpolate": _interpolate,
    **dict.fromkeys(("clone", "contiguous", "detach", "float"), _unchanged),
    "to": _to,
    "dropout": _dropout,
}
