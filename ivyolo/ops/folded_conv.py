"""A Conv for inference: convolution, bias, SiLU and a residual in one kernel."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ivyolo.ops import _checks, _cpu_conv, _native, tuning
from ivyolo.ops._backend import current_backend, use_kernel
from ivyolo.ops._pixels import with_pixel_stride
from ivyolo.ops._registry import register
from ivyolo.ops._tensors import acc_dtype, as_parameter
from ivyolo.ops.reference import folded_conv as reference


def conv_silu(
    maps: Sequence[Tensor],
    coarse: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: int,
) -> Tensor:
    """``silu(conv2d(x, weight, bias, stride)) + residual``, padded by half the kernel with zeros.

    The channels of ``x`` are those of ``coarse`` upsampled twice, then those of each of ``maps``.
    The kernel reads them where they lie, slices too, and gives a channels-last map. ``weight`` is
    ``[out, in, k, k]`` with an odd k, of the maps' dtype; ``bias`` may be wider. The kernel has no
    gradient, so the reference runs where one is needed. Autocast applies as it does to ``conv2d``.
    """
    device_type = weight.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        maps = [_autocast(x, dtype) for x in maps]
        coarse = None if coarse is None else _autocast(coarse, dtype)
        residual = None if residual is None else _autocast(residual, dtype)
        weight = _autocast(weight, dtype)

    if use_kernel(weight):
        obstacle = _missing_kernel(weight.device, weight.dtype)
        tensors = [*maps, coarse, weight, bias, residual]
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
            obstacle = "the kernel of a folded convolution has no gradient"
        if obstacle is None:
            return _op(list(maps), coarse, weight, bias, residual, stride)
        if current_backend() == "fused":
            raise RuntimeError(obstacle)
    return reference.conv_silu(maps, coarse, weight, bias, residual, stride)


class FoldedConv(nn.Module):
    """Called like :class:`Conv`, whose batch norm is now in the buffers ``weight`` and ``bias``."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, stride: int) -> None:
        super().__init__()
        self.register_buffer("weight", weight.contiguous(memory_format=torch.channels_last))
        self.register_buffer("bias", bias.to(acc_dtype(weight)))
        self.stride = stride

    def forward(
        self, *maps: Tensor, coarse: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return conv_silu(maps, coarse, self.weight, self.bias, residual, self.stride)

    def extra_repr(self) -> str:
        out_channels, in_channels, kernel_size, _ = self.weight.shape
        return f"{in_channels}, {out_channels}, kernel_size={kernel_size}, stride={self.stride}"


def has_conv_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this machine has a convolution kernel for maps of ``dtype`` on ``device``."""
    if device.type not in ("cpu", "cuda"):
        return False
    problem = _native.problem("cpu" if device.type == "cpu" else "triton", device.index)
    return not problem and _missing_kernel(device, dtype) is None


def _missing_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    like = torch.empty(0, dtype=dtype, device=device)
    if not _native.on_gpu(like):
        if not _cpu_conv.supports(dtype):
            return f"ivyolo has no convolution kernel for {dtype} on this CPU"
    elif dtype.itemsize != 2 or not _native.has_tensor_cores(like):
        return "ivyolo's convolution kernel for GPUs needs 16-bit maps, and sm_80 or later"
    return None


# torch.compile runs it, and does not trace it. torch.compiler.assume_constant_result would do the
# same, but takes a second to import.
_missing_kernel._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == torch.float64 else x.to(dtype)


def _check(
    maps: Sequence[Tensor],
    coarse: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: int,
) -> tuple[int, int, int, int]:
    """Refuse what the kernels cannot take. Returns the shape of the result."""
    if not maps or stride < 1:
        raise ValueError(f"need a map and a positive stride, not {len(maps)} and {stride}")
    _checks.feature_map("weight", weight)
    out_channels, in_channels, kernel_height, kernel_width = weight.shape
    if kernel_height != kernel_width or kernel_width % 2 == 0:
        raise ValueError(f"weight has shape {list(weight.shape)}, but must be square and odd")
    _checks.tensor("bias", bias, weight, (out_channels,))

    same_dtype = frozenset({weight.dtype})
    _checks.feature_map("maps[0]", maps[0])
    batch, _, height, width = maps[0].shape
    if height == 0 or width == 0:
        raise ValueError(f"maps[0] has shape {list(maps[0].shape)}, which has no pixels")
    channels = 0
    for index, x in enumerate(maps):
        _checks.feature_map(f"maps[{index}]", x)
        _checks.tensor(f"maps[{index}]", x, weight, (batch, x.shape[1], height, width), same_dtype)
        channels += x.shape[1]
    if coarse is not None:
        _checks.feature_map("coarse", coarse)
        if height % 2 or width % 2:
            raise ValueError(f"beside coarse, maps must have even sides, not {height} x {width}")
        half_size = (batch, coarse.shape[1], height // 2, width // 2)
        _checks.tensor("coarse", coarse, weight, half_size, same_dtype)
        channels += coarse.shape[1]
    if channels != in_channels:
        raise ValueError(f"the maps have {channels} channels, but weight takes {in_channels}")
    if residual is not None:
        _checks.tensor("residual", residual, weight, dtypes=same_dtype)
    return batch, out_channels, (height - 1) // stride + 1, (width - 1) // stride + 1


def _allocate(
    maps: Sequence[Tensor],
    coarse: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: int,
) -> Tensor:
    shape = _check(maps, coarse, weight, bias, residual, stride)
    layout = torch.channels_last
    return torch.empty(shape, dtype=weight.dtype, device=weight.device, memory_format=layout)


def _forward(
    maps: Sequence[Tensor],
    coarse: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: int,
) -> Tensor:
    out = _allocate(maps, coarse, weight, bias, residual, stride)
    if obstacle := _missing_kernel(weight.device, weight.dtype):
        raise RuntimeError(obstacle)
    if out.numel() == 0:
        return out
    _, _, height, width = maps[0].shape
    sources = [(*with_pixel_stride(x), 0) for x in maps]
    if coarse is not None:
        sources.insert(0, (*with_pixel_stride(coarse), 1))
    residual_stride = 0
    if residual is not None:
        residual, residual_stride = with_pixel_stride(residual.expand_as(out))

    if not _native.on_gpu(out):
        _cpu_conv.conv_silu(
            maps=sources,
            weight=weight,
            bias=bias,
            residual=residual,
            residual_stride=residual_stride,
            out=out,
            height=height,
            width=width,
            stride=stride,
        )
        return out

    from ivyolo.ops._triton import conv as triton_conv

    def with_triton(tile: triton_conv.Tile) -> list[Tensor]:
        triton_conv.conv_silu(
            maps=sources,
            weight=weight.contiguous(memory_format=torch.channels_last),
            bias=as_parameter(bias, out),
            residual=residual,
            residual_stride=residual_stride,
            out=out,
            height=height,
            width=width,
            stride=stride,
            tile=tile,
        )
        return [out]

    def with_torch() -> list[Tensor]:
        result = reference.conv_silu(maps, coarse, weight, bias, residual, stride)
        return [result.to(out.dtype).contiguous(memory_format=torch.channels_last)]

    pixels = tuning.size_class(out.numel() // out.shape[1])
    tiles = triton_conv.tiles_to_try(pixels, out.shape[1], out.device)
    if current_backend() == "fused":
        return with_triton(tiles[0])[0]
    paths: dict[str, tuning.Candidate] = {tuning.TORCH: with_torch}
    for tile in tiles:
        paths[f"tile {tile.pixels}x{tile.channels}"] = functools.partial(with_triton, tile)
    key = _job_name(sources, weight, residual_stride, stride, pixels)
    return tuning.run_best(out.device, key, paths, tuning.TOLERANCES[out.dtype])[0]


def _job_name(
    sources: Sequence[tuple[Tensor, int, int]],
    weight: Tensor,
    residual_stride: int,
    stride: int,
    pixels: int,
) -> str:
    """Tells apart all that compiles to a kernel of its own, so that each such kernel is checked."""
    inputs = " + ".join(
        f"{x.shape[1]}/{pixel_stride}{' upsampled' if shift else ''}"
        for x, pixel_stride, shift in sources
    )
    out_channels, _, size, _ = weight.shape
    residual = f", residual/{residual_stride}" if residual_stride else ""
    return (
        f"convolution: {inputs} to {out_channels} channels{residual},"
        f" {size}x{size} stride {stride}, {pixels} pixels, {weight.dtype}"
    )


_op = register(
    "_conv_silu(Tensor[] maps, Tensor? coarse, Tensor weight, Tensor bias, Tensor? residual,"
    " int stride) -> Tensor",
    kernel=_forward,
    fake=_allocate,
)
