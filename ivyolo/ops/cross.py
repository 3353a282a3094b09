"""Cross fusion: Bi-Fusion's second pair of blends. Equations are those of the IV-YOLO paper."""

from typing import Any

from torch import Tensor

from ivyolo.ops import _checks, reference
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._kernels import layer_kernels
from ivyolo.ops._registry import NO_SECOND_DERIVATIVE, Gradient, register, register_autocast
from ivyolo.ops._tensors import as_parameter, dense_like, empty_like, promoted


def cross_fusion(
    visible: Tensor, infrared: Tensor, top_down: Tensor, weights: Tensor, eps: float = 1e-4
) -> tuple[Tensor, Tensor]:
    """Blend each camera's map with ``top_down``, in one pass: what Eq. 5 and 4 convolve.

    With ``(v, i) = relu(weights)``, returns ``(v * visible + i * top_down) * v / ((v + i) * v +
    eps)`` and the same with the cameras exchanged. The three maps have one shape and dtype. The
    results have that dtype, and the memory format of ``visible``.
    """
    if use_kernel(visible):
        return _op(visible, infrared, top_down, weights, eps)
    return reference.cross_fusion(visible, infrared, top_down, weights, eps)


def _allocate(
    visible: Tensor, infrared: Tensor, top_down: Tensor, weights: Tensor, eps: float = 1e-4
) -> tuple[Tensor, Tensor]:
    _checks.cross_fusion(visible, infrared, top_down, weights, eps)
    return empty_like(visible), empty_like(visible)


def _forward(
    visible: Tensor, infrared: Tensor, top_down: Tensor, weights: Tensor, eps: float = 1e-4
) -> tuple[Tensor, Tensor]:
    outs = _allocate(visible, infrared, top_down, weights, eps)
    layer_kernels(visible).cross_fusion(
        inputs=[dense_like(x, visible) for x in (visible, infrared, top_down)],
        weights=as_parameter(weights, visible),
        outs=outs,
        eps=eps,
    )
    return outs


def _allocate_gradients(
    grads: list[Tensor], inputs: list[Tensor], weights: Tensor, eps: float
) -> tuple[list[Tensor], Tensor]:
    visible, infrared, top_down = inputs
    grad_visible, grad_infrared = grads
    _checks.cross_fusion(visible, infrared, top_down, weights, eps)
    _checks.like("grads[0]", grad_visible, visible)
    _checks.like("grads[1]", grad_infrared, visible)
    return [empty_like(visible) for _ in inputs], empty_like(as_parameter(weights, visible))


def _backward(
    grads: list[Tensor], inputs: list[Tensor], weights: Tensor, eps: float
) -> tuple[list[Tensor], Tensor]:
    grad_inputs, grad_weights = _allocate_gradients(grads, inputs, weights, eps)
    visible = inputs[0]
    layer_kernels(visible).cross_fusion_backward(
        grads=[dense_like(grad, visible) for grad in grads],
        inputs=[dense_like(x, visible) for x in inputs],
        weights=as_parameter(weights, visible),
        grad_inputs=grad_inputs,
        grad_weights=grad_weights,
        eps=eps,
    )
    return grad_inputs, grad_weights


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    visible, infrared, top_down, weights, ctx.eps = inputs
    ctx.save_for_backward(weights, visible, infrared, top_down)


def _gradients(ctx: Any, grad_visible: Tensor, grad_infrared: Tensor) -> tuple[Tensor | None, ...]:
    weights, *maps = ctx.saved_tensors
    grad_maps, grad_weights = _backward_op([grad_visible, grad_infrared], maps, weights, ctx.eps)
    return *grad_maps, grad_weights, None


def _autocast(
    visible: Tensor, infrared: Tensor, top_down: Tensor, weights: Tensor, eps: float = 1e-4
) -> tuple[Any, ...]:
    return *promoted([visible, infrared, top_down]), weights, eps


_op = register(
    "cross_fusion(Tensor visible, Tensor infrared, Tensor top_down, Tensor weights,"
    " float eps=1e-4) -> (Tensor, Tensor)",
    kernel=_forward,
    fake=_allocate,
    gradient=Gradient(_save, _gradients, reference.cross_fusion),
)
_backward_op = register(
    "_cross_fusion_backward(Tensor[] grads, Tensor[] inputs, Tensor weights, float eps)"
    " -> (Tensor[], Tensor)",
    kernel=_backward,
    fake=_allocate_gradients,
    gradient=NO_SECOND_DERIVATIVE,
)
register_autocast(_op, _autocast)
