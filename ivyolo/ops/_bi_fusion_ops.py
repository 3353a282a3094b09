"""The whole Bi-Fusion layer as one CPU op for inference, and one for training.

Their reference is :class:`BiFusion` run step by step. ``statistics`` ``[2, 2C]`` are the means and
the biased variances of the layer's batch norms.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivyolo.ops import _checks, _native
from ivyolo.ops._registry import NO_SECOND_DERIVATIVE, Gradient, register
from ivyolo.ops._tensors import as_parameter, dense_like, empty_like, is_channels_last

DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})


class Arguments(NamedTuple):
    """What every op here takes last. The Convs are stacked: top-down, visible, infrared."""

    visible: Tensor  # [N, C, H, W]
    infrared: Tensor
    weights: Tensor  # [2], of the blends
    conv_weights: Tensor  # [2C, C]
    norm_parameters: Tensor  # [2, 2C]: the batch norms' weights, then their biases
    eps: float
    norm_eps: float

    def check(self) -> None:
        visible = self.visible
        _checks.feature_map("visible", visible)
        _checks.tensor("visible", visible, dtypes=DTYPES)
        channels = visible.shape[1]
        if channels < 2 or visible.is_cuda:
            raise ValueError("visible must be on the CPU, and have two channels or more")
        _checks.like("infrared", self.infrared, visible)
        _checks.tensor("weights", self.weights, visible, (2,))
        _checks.tensor("conv_weights", self.conv_weights, visible, (2 * channels, channels))
        _checks.tensor("norm_parameters", self.norm_parameters, visible, (2, 2 * channels))
        _checks.epsilon(self.eps)
        _checks.epsilon(self.norm_eps)

    def for_kernel(self) -> dict[str, Any]:
        visible = self.visible
        return {
            "visible": dense_like(visible, visible),
            "infrared": dense_like(self.infrared, visible),
            "channels_last": is_channels_last(visible),
            "weights": as_parameter(self.weights, visible),
            "conv_weights": as_parameter(self.conv_weights, visible),
            "norm_parameters": as_parameter(self.norm_parameters, visible),
            "eps": self.eps,
            "norm_eps": self.norm_eps,
        }


_ARGUMENTS = (
    "Tensor visible, Tensor infrared, Tensor weights, Tensor conv_weights, Tensor norm_parameters,"
    " float eps, float norm_eps"
)


def _empty_floats(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=torch.float32, device=like.device)


def _allocate(statistics: Tensor, *arguments: Any) -> Tensor:
    layer = Arguments._make(arguments)
    layer.check()
    _checks.tensor("statistics", statistics, layer.visible, layer.norm_parameters.shape)
    return empty_like(layer.visible)


def _infer(statistics: Tensor, *arguments: Any) -> Tensor:
    out = _allocate(statistics, *arguments)
    _native.load("cpu").bi_fusion(
        statistics=as_parameter(statistics, out), out=out, **Arguments._make(arguments).for_kernel()
    )
    return out


def _convolved_shape(visible: Tensor) -> tuple[int, ...]:
    batch, channels, height, width = visible.shape
    return 2, batch, height, width, channels


def _allocate_training(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the batch's statistics, and the convolutions' results for the backward pass."""
    layer = Arguments._make(arguments)
    layer.check()
    visible = layer.visible
    convolved = torch.empty(_convolved_shape(visible), dtype=visible.dtype, device=visible.device)
    return empty_like(visible), _empty_floats(layer.norm_parameters), convolved


def _train(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, statistics, convolved = _allocate_training(*arguments)
    _native.load("cpu").bi_fusion_train(
        statistics=statistics,
        convolved=convolved,
        out=out,
        **Arguments._make(arguments).for_kernel(),
    )
    return out, statistics, convolved


def _allocate_gradients(
    grad: Tensor, statistics: Tensor, convolved: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    """One for each tensor of ``Arguments``."""
    grad_visible = _allocate(statistics, *arguments)
    layer = Arguments._make(arguments)
    _checks.like("grad", grad, layer.visible)
    _checks.tensor("convolved", convolved, grad, _convolved_shape(grad), frozenset({grad.dtype}))
    return (
        grad_visible,
        empty_like(layer.visible),
        _empty_floats(layer.weights),
        _empty_floats(layer.conv_weights),
        _empty_floats(layer.norm_parameters),
    )


def _backward(
    grad: Tensor, statistics: Tensor, convolved: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    grads = _allocate_gradients(grad, statistics, convolved, *arguments)
    grad_visible, grad_infrared, grad_weights, grad_conv_weights, grad_norm_parameters = grads
    _native.load("cpu").bi_fusion_backward(
        grad=dense_like(grad, grad_visible),
        statistics=as_parameter(statistics, grad),
        convolved=convolved.contiguous(),
        workspace=empty_like(grad),
        grad_visible=grad_visible,
        grad_infrared=grad_infrared,
        grad_weights=grad_weights,
        grad_conv_weights=grad_conv_weights,
        grad_norm_parameters=grad_norm_parameters,
        **Arguments._make(arguments).for_kernel(),
    )
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.eps, ctx.norm_eps = inputs
    _, statistics, convolved = output
    ctx.save_for_backward(statistics, convolved, *tensors)
    ctx.mark_non_differentiable(statistics, convolved)
    ctx.set_materialize_grads(False)  # or autograd would fill two maps with zeros for convolved


def _gradients(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(Arguments._fields)
    return *_backward_op(grad, *ctx.saved_tensors, ctx.eps, ctx.norm_eps), None, None


infer = register(
    f"_bi_fusion(Tensor statistics, {_ARGUMENTS}) -> Tensor", kernel=_infer, fake=_allocate
)
train = register(
    f"_bi_fusion_train({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    kernel=_train,
    fake=_allocate_training,
    gradient=Gradient(_save, _gradients),
)
_backward_op = register(
    f"_bi_fusion_backward(Tensor grad, Tensor statistics, Tensor convolved, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    kernel=_backward,
    fake=_allocate_gradients,
    gradient=NO_SECOND_DERIVATIVE,
)
