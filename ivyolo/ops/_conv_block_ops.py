"""Convolution, batch norm, activation and a residual as one CPU op for training.

Its reference is the layer that calls it, run step by step. kernels/cpu/layers/conv_block/ has the
formulas.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivyolo.ops import _checks, _cpu_conv, _native
from ivyolo.ops._pixels import with_strides
from ivyolo.ops._registry import NO_SECOND_DERIVATIVE, below_autograd, register
from ivyolo.ops._tensors import as_parameter, cast, is_eager

_ACTIVATIONS = {"none": 0, "relu": 1, "silu": 2}  # as in kernels/cpu/plan/plan.h
_CHANNELS_LAST = torch.channels_last
_FLOAT32, _INT64 = frozenset({torch.float32}), frozenset({torch.int64})
# The kernels' offsets within a few rows have 32 bits.
LARGEST_ROW = 1 << 24  # elements, times the kernel size and the stride


class Layer(NamedTuple):
    """What both ops take first."""

    sources: Sequence[Tensor]  # [N, C, H, W] each, whose channels are joined
    upsamples: bool  # whether the first source is half the size of the others
    weight: Tensor  # [out, in, k, k], or [channels, 1, k, k] for a depthwise convolution
    scale: Tensor | None  # the batch norm's weight. Without it there is only a bias
    bias: Tensor
    stride: int
    activation: str
    eps: float

    def check(self) -> tuple[int, int, int, int]:
        """Refuse what the kernels cannot take. Returns the shape of the result."""
        sources, weight, stride = self.sources, self.weight, self.stride
        if len(sources) <= self.upsamples or stride < 1:
            raise ValueError(f"need a map at full size and a positive stride, not {stride}")
        last = sources[-1]
        _checks.feature_map("sources[-1]", last)
        if not (last.is_cpu and _cpu_conv.supports(last.dtype)):
            raise RuntimeError(f"ivyolo has no such kernel for {last.dtype} on this {last.device}")
        batch, _, height, width = last.shape
        inputs = 0
        for index, x in enumerate(sources):
            factor = 2 if self.upsamples and index == 0 else 1
            if x is not last or factor == 2:
                _checks.feature_map("each source", x)
                _checks.tensor("each source", x, last, dtypes=frozenset({last.dtype}))
            images, channels, rows, columns = x.shape
            if (images, factor * rows, factor * columns) != (batch, height, width) or not x.numel():
                raise ValueError(f"sources[{index}] has shape {list(x.shape)}, which does not fit")
            inputs += channels

        _checks.feature_map("weight", weight)
        outputs, _, _, size = weight.shape
        depthwise = weight.shape[1] == 1 and inputs == outputs and len(sources) == 1
        _checks.tensor("weight", weight, last, (outputs, 1 if depthwise else inputs, size, size))
        if size % 2 == 0 or outputs == 0:
            raise ValueError(f"weight has shape {list(weight.shape)}, but needs an odd size")
        if (width + size) * (inputs + outputs) * size * stride > LARGEST_ROW:
            raise ValueError(f"rows of {width} pixels are too long for this layer")
        _checks.tensor("bias", self.bias, last, (outputs,))
        if self.scale is not None:
            _checks.tensor("scale", self.scale, last, (outputs,))
        if self.activation not in (("none",) if self.scale is None else _ACTIVATIONS):
            raise ValueError(f"this layer cannot have the activation {self.activation!r}")
        _checks.epsilon(self.eps)
        return batch, outputs, (height - 1) // stride + 1, (width - 1) // stride + 1

    def for_kernel(self) -> tuple[Any, ...]:
        x = self.sources[0]
        return (
            [with_strides(source) for source in self.sources],
            self.upsamples,
            cast(self.weight, torch.float32).contiguous(memory_format=_CHANNELS_LAST),
            None if self.scale is None else as_parameter(self.scale, x),
            as_parameter(self.bias, x),
            self.stride,
            _ACTIVATIONS[self.activation],
            self.eps,
        )


class Extras(NamedTuple):
    """What the forward op takes last. They all need a batch norm."""

    residual: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None
    momentum: float = 0.0


_LAYER = (
    "Tensor[] sources, bool upsamples, Tensor weight, Tensor? scale, Tensor bias, int stride,"
    " str activation, float eps"
)


def _empty_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=_CHANNELS_LAST)


def _allocate(layer: Layer, extras: Extras) -> tuple[Tensor, Tensor, Tensor]:
    """The result, then what the batch norm saves: its input, and the mean and biased variance."""
    shape = layer.check()
    out = _empty_map(layer.sources[-1], shape)
    residual, mean, variance, batches, _ = extras
    if residual is not None:
        _checks.like("residual", residual, out)
    if mean is not None and variance is not None and batches is not None:
        _checks.tensor("running_mean", mean, out, layer.bias.shape, _FLOAT32)
        _checks.tensor("running_var", variance, out, layer.bias.shape, _FLOAT32)
        _checks.tensor("batches", batches, out, (), _INT64)
        if not (mean.is_contiguous() and variance.is_contiguous()):
            raise ValueError("running_mean and running_var must be contiguous")
    elif not (mean is None and variance is None and batches is None):
        raise ValueError("running_mean, running_var and batches must be given together")
    if layer.scale is not None:
        return out, torch.empty_like(out), out.new_empty((2, out.shape[1]), dtype=torch.float32)
    if residual is not None or mean is not None:
        raise ValueError("a residual and running statistics need a scale")
    return out, out.new_empty(0), out.new_empty(0, dtype=torch.float32)


def _forward(layer: Layer, extras: Extras) -> tuple[Tensor, Tensor, Tensor]:
    out, convolved, statistics = _allocate(layer, extras)
    _native.load("cpu").conv_block(
        *layer.for_kernel(),
        out if layer.scale is None else convolved,
        statistics,
        None if extras.residual is None else with_strides(extras.residual),
        *extras[1:],
        out,
    )
    return out, convolved, statistics


def _allocate_gradients(
    layer: Layer, grad: Tensor, convolved: Tensor, statistics: Tensor, wanted: Sequence[bool]
) -> list[Tensor]:
    """Those of the bias and the scale, then the ``wanted`` ones of the weight and the sources."""
    shape, x = layer.check(), layer.sources[-1]
    _checks.tensor("grad", grad, x, shape, frozenset({x.dtype}))
    if layer.scale is not None:
        _checks.like("convolved", convolved, grad)
        _checks.tensor("statistics", statistics, x, (2, grad.shape[1]), _FLOAT32)
    if len(wanted) != 1 + len(layer.sources):
        raise ValueError("wanted must have an entry for the weight, and one for each source")
    grad_bias = grad.new_empty(grad.shape[1], dtype=torch.float32)
    grads = [grad_bias, grad_bias.new_empty(0 if layer.scale is None else grad.shape[1])]
    if wanted[0]:
        weight = layer.weight.contiguous(memory_format=_CHANNELS_LAST)
        grads.append(torch.empty_like(weight, dtype=torch.float32))
    sources = zip(layer.sources, wanted[1:], strict=True)
    return grads + [_empty_map(x, x.shape) for x, is_wanted in sources if is_wanted]


def _with_gaps(grads: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The weight's and each source's gradient among ``grads``, or None where it is not wanted."""
    given = iter(grads[2:])
    return [next(given) if is_wanted else None for is_wanted in wanted]


def _backward(
    layer: Layer, grad: Tensor, convolved: Tensor, statistics: Tensor, wanted: Sequence[bool]
) -> list[Tensor]:
    grads = _allocate_gradients(layer, grad, convolved, statistics, wanted)
    grad_weight, *grad_sources = _with_gaps(grads, wanted)
    strided = with_strides(grad)
    _native.load("cpu").conv_block_backward(
        *layer.for_kernel(),
        strided if layer.scale is None else with_strides(convolved),  # any finite map would do
        statistics.contiguous(),
        strided,
        grad_sources,
        grad_weight,
        grads[1],
        grads[0],
    )
    return grads


class _Gradient(torch.autograd.Function):
    """``run`` is the op or its kernel. The tensors follow again, since autograd must see each."""

    @staticmethod
    def forward(ctx: Any, run: Any, layer: Layer, extras: Extras, *tensors: Any) -> Any:
        out, convolved, statistics = run(layer, extras)
        ctx.save_for_backward(convolved, statistics, *tensors[1:])
        ctx.settings = layer.upsamples, layer.stride, layer.activation, layer.eps
        ctx.mark_non_differentiable(convolved, statistics)
        ctx.set_materialize_grads(False)  # or autograd would fill a map with zeros for convolved
        return out, convolved, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        convolved, statistics, bias, scale, weight, *sources = ctx.saved_tensors
        upsamples, *settings = ctx.settings
        layer = Layer(sources, upsamples, weight, scale, bias, *settings)
        has_residual, _, _, *wanted = ctx.needs_input_grad[3:]
        # With gradients enabled a second derivative may follow, which the op refuses.
        if is_eager(grad) and not torch.is_grad_enabled():
            grads = _backward(layer, grad, convolved, statistics, wanted)
        else:
            grads = _backward_op(*layer, grad, convolved, statistics, wanted)
        grad_residual = grad if has_residual else None
        grad_scale = None if scale is None else grads[1]
        return None, None, None, grad_residual, grads[0], grad_scale, *_with_gaps(grads, wanted)


def _differentiable(run: Any, layer: Layer, extras: Extras) -> tuple[Tensor, Tensor, Tensor]:
    tensors = extras.residual, layer.bias, layer.scale, layer.weight, *layer.sources
    return _Gradient.apply(run, layer, extras, *tensors)


def conv_block(layer: Layer, extras: Extras) -> Tensor:
    """The op's result. A step has a hundred, so where it can it skips the dispatcher."""
    if is_eager(layer.sources[0]):
        return _differentiable(_forward, layer, extras)[0]
    return _op(*layer, *extras)[0]


def _grouped(arguments: Sequence[Any]) -> tuple[Layer, Extras]:
    count = len(Layer._fields)
    return Layer._make(arguments[:count]), Extras._make(arguments[count:])


def _below_autograd(layer: Layer, extras: Extras) -> tuple[Tensor, Tensor, Tensor]:
    return below_autograd(_op, *layer, *extras)


_op = register(
    f"_conv_block({_LAYER}, Tensor? residual, Tensor(a!)? running_mean, Tensor(b!)? running_var,"
    " Tensor(c!)? batches, float momentum) -> (Tensor, Tensor, Tensor)",
    kernel=lambda *arguments: _forward(*_grouped(arguments)),
    fake=lambda *arguments: _allocate(*_grouped(arguments)),
    autograd=lambda *arguments: _differentiable(_below_autograd, *_grouped(arguments)),
)
_backward_op = register(
    f"_conv_block_backward({_LAYER}, Tensor grad, Tensor convolved, Tensor statistics,"
    " bool[] wanted) -> Tensor[]",
    kernel=lambda *arguments: _backward(Layer._make(arguments[:-4]), *arguments[-4:]),
    fake=lambda *arguments: _allocate_gradients(Layer._make(arguments[:-4]), *arguments[-4:]),
    gradient=NO_SECOND_DERIVATIVE,
)
