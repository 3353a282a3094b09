"""Whether a kernel may do a module's work without calling it. torch has no public way to ask."""

import torch
from torch import nn
from torch.nn.modules.module import _has_any_global_hook


def has_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` runs more than the ``forward`` of its class."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def can_bypass(module: nn.Module) -> bool:
    """False if it or all modules have hooks, and under ``torch.func``, which must see each step."""
    return not (
        has_hooks(module) or _has_any_global_hook() or torch._C._are_functorch_transforms_active()
    )
