"""The convolution of a folded network."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from ivyolo.ops.conv import joined


def conv_silu(
    maps: Sequence[Tensor],
    coarse: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: int,
) -> Tensor:
    """The contract is that of :func:`ivyolo.ops.folded_conv.conv_silu`."""
    padding = int(weight.shape[3]) // 2
    x = functional.conv2d(joined(maps, coarse), weight, bias.to(weight.dtype), stride, padding)
    x = functional.silu(x, inplace=True)
    return x if residual is None else x.add_(residual)
