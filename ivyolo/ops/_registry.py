"""Registration of ops in ``torch.ops.ivyolo``."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("ivyolo", "DEF")


def register(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    differentiate: Callable[..., Any] | None = None,
) -> Any:
    """Define an op and return it.

    ``differentiate`` takes the op's arguments and applies its autograd Function. Without one the
    op's results never require a gradient. Trailing arguments left at their defaults are not
    passed on by torch, so each callable repeats the schema's defaults.
    """
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.ivyolo, name).default
    _library.impl(name, kernel, "CPU")
    _library.impl(name, kernel, "CUDA")
    torch.library.register_fake(op, fake, lib=_library)

    # torch.library.register_autograd costs several times this, which decides on small inputs.
    def autograd(*arguments: Any) -> Any:
        if differentiate and torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return differentiate(*arguments)
        return below_autograd(op, *arguments)

    _library.impl(name, autograd if differentiate else torch.library.fallthrough_kernel, "Autograd")
    return op


def below_autograd(op: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def register_autocast(op: Any, cast: Callable[..., tuple[Any, ...]]) -> None:
    """Under autocast, pass the op's arguments through ``cast`` first."""
    for key in ("AutocastCPU", "AutocastCUDA"):
        excluded = torch.DispatchKeySet(getattr(torch.DispatchKey, key))

        def kernel(*arguments: Any, excluded: torch.DispatchKeySet = excluded) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(excluded):
                return op(*cast(*arguments))

        _library.impl(op, kernel, key)
