"""Registration of ops in ``torch.ops.ivyolo``, through ``torch.library``."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

_library = torch.library.Library("ivyolo", "DEF")


class Gradient(NamedTuple):
    """How an op is differentiated.

    ``setup_context`` and ``backward`` are as for ``torch.library.register_autograd``. The
    transforms of ``torch.func`` cannot use those, so under them the op is ``reference``: the same
    function in plain PyTorch.
    """

    setup_context: Callable[..., None] | None
    backward: Callable[..., Any]
    reference: Callable[..., Any] | None = None


def _refuse_second_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError(
        'ivyolo\'s kernels cannot differentiate twice: use ops.use_backend("reference")'
    )


# For the op that computes a backward pass.
NO_SECOND_DERIVATIVE = Gradient(setup_context=None, backward=_refuse_second_derivative)


def register(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    autograd: Callable[..., Any] | None = None,
    *,
    gradient: Gradient | None = None,
) -> Any:
    """Define an op for CPU and CUDA tensors, and return it.

    ``fake`` checks the arguments and allocates the results. torch does not pass on trailing
    arguments that have their default values, so each callable repeats the schema's defaults.

    torch refuses a ``gradient`` for an op that changes an argument in place. Such an op gives
    ``autograd`` instead, which takes the op's arguments and applies an autograd Function. With
    neither, the op's results never require a gradient.
    """
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.ivyolo, name).default
    _library.impl(name, kernel, "CPU")
    _library.impl(name, kernel, "CUDA")
    torch.library.register_fake(op, fake, lib=_library)

    if gradient is not None:
        torch.library.register_autograd(
            op, gradient.backward, setup_context=gradient.setup_context, lib=_library
        )
        if gradient.reference is not None:
            _library.impl(name, gradient.reference, "FuncTorchDynamicLayerFrontMode")
    elif autograd is not None:

        def autograd_kernel(*arguments: Any) -> Any:
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
                return autograd(*arguments)
            return below_autograd(op, *arguments)

        _library.impl(name, autograd_kernel, "Autograd")
    else:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return op


def below_autograd(op: Any, *arguments: Any) -> Any:
    """Call ``op`` from the Function that it was given as ``autograd``."""
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def register_autocast(op: Any, cast: Callable[..., tuple[Any, ...]]) -> None:
    """Under autocast, pass the op's arguments through ``cast`` first.

    ``torch.library.register_autocast`` would cast every tensor to one fixed dtype.
    """
    for device_type in ("cpu", "cuda"):

        def kernel(*arguments: Any, device_type: str = device_type) -> Any:
            with torch.autocast(device_type, enabled=False):
                return op(*cast(*arguments))

        _library.impl(op, kernel, f"Autocast{device_type.upper()}")
