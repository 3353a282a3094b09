"""The CPU's convolution kernels: the layout of their weights, and the call for one layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ivyolo.ops import _native

# As in kernels/cpu/plan/plan.h.
GROUP = 16  # output channels that are computed together
WORD = 4  # bytes of a pixel that one multiply-add reads

_ELEMENTS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.uint8: "uint8"}


def element_of(dtype: torch.dtype) -> Any:
    """The kernels' name for ``dtype``."""
    return getattr(_native.load("cpu").plan.Element, _ELEMENTS[dtype])


def supports(dtype: torch.dtype) -> bool:
    """Whether this CPU has a kernel for maps of ``dtype``. Only x86 with AVX2 or more has any."""
    return dtype in _ELEMENTS and _native.load("cpu").plan.supports(element_of(dtype))


def is_square_and_centred(conv: nn.Conv2d) -> bool:
    """Whether its window is odd and dense, is padded by half with zeros, and has one stride."""
    size = conv.kernel_size[0]
    return (
        size % 2 == 1
        and conv.kernel_size == (size, size)
        and conv.padding == (size // 2, size // 2)
        and conv.padding_mode == "zeros"
        and conv.stride[0] == conv.stride[1]
        and conv.dilation == (1, 1)
    )


def pad_to_groups(values: Tensor) -> Tensor:
    """Pad the first dimension, the output channels, with zeros to whole groups."""
    return functional.pad(values, (0, 0) * (values.dim() - 1) + (0, -len(values) % GROUP))


def pack_weights(parts: Sequence[Tensor]) -> Tensor:
    """Each source map's weights ``[out, in, k, k]`` as one ``[groups, terms, 16, word]``.

    A term is one word of one tap of one source. A source's last word is padded with zeros.
    """
    word = WORD // parts[0].element_size()
    taps = [functional.pad(part.permute(0, 2, 3, 1), (0, -part.shape[1] % word)) for part in parts]
    rows = pad_to_groups(torch.cat([part.flatten(1) for part in taps], dim=1))
    return rows.view(len(rows) // GROUP, GROUP, -1, word).transpose(1, 2).contiguous()


class _Packed(NamedTuple):
    source: tuple[Any, ...]  # changes whenever the layer's tensors do
    weights: Tensor
    scales: Tensor
    biases: Tensor


_packed_by_weight = WeakIdKeyDictionary()


def _packed(weight: Tensor, bias: Tensor, widths: list[int]) -> _Packed:
    # A tensor made in inference mode does not count its changes, so it is packed every time.
    countable = not (weight.is_inference() or bias.is_inference())
    versions = (weight._version, bias._version) if countable else object()
    source = (versions, weight.data_ptr(), bias.data_ptr(), widths)
    packed = _packed_by_weight.get(weight)
    if packed is None or packed.source != source:
        biases = pad_to_groups(bias.detach().float())
        weights = pack_weights(weight.detach().split(widths, dim=1))
        packed = _Packed(source, weights, torch.ones_like(biases), biases)
        _packed_by_weight[weight] = packed
    return packed


def conv_silu(
    *,
    maps: Sequence[tuple[Tensor, int, int]],
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    residual_stride: int,
    out: Tensor,
    height: int,
    width: int,
    stride: int,
) -> None:
    """Each of ``maps`` is a tensor, its pixel stride, and 1 if it is to be upsampled."""
    packed = _packed(weight, bias, [x.shape[1] for x, _, _ in maps])
    batch, channels = out.shape[:2]
    _native.load("cpu").plan.conv_silu(
        threads=torch.get_num_threads(),
        element=element_of(out.dtype),
        maps=[(x.data_ptr(), x.shape[1], pixel_stride, shift) for x, pixel_stride, shift in maps],
        weights=packed.weights.data_ptr(),
        scales=packed.scales.data_ptr(),
        biases=packed.biases.data_ptr(),
        residual=None if residual is None else (residual.data_ptr(), channels, residual_stride, 0),
        out=(out.data_ptr(), channels, channels, 0),
        batch=batch,
        height=height,
        width=width,
        kernel_size=weight.shape[3],
        stride=stride,
    )
