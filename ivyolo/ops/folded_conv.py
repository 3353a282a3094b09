"""A Conv for inference, as one kernel from its inputs to its result."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ivyolo.ops import _cpu_conv, _native
from ivyolo.ops._backend import use_kernel
from ivyolo.ops.conv import joined


def has_conv_kernel(like: Tensor) -> bool:
    """On a GPU the kernel needs tensor cores, and on a CPU an instruction for the dtype."""
    if not use_kernel(like):
        return False
    if _native.on_gpu(like):
        return like.element_size() == 2 and _native.has_tensor_cores(like)
    return _cpu_conv.supports(like.dtype)


class FoldedConv(nn.Module):
    """Called like :class:`Conv`, whose batch norm is now in ``weight`` and ``bias``.

    The kernel reads slices, the maps to be joined and the coarse one where they lie. Where there
    is none, torch's convolution runs. It has no gradient, and stays on the device of ``weight``.
    """

    def __init__(self, weight: Tensor, bias: Tensor, stride: int) -> None:
        super().__init__()
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.bias, self.stride = bias.to(weight.dtype), stride
        self.fused = weight.shape[3] % 2 == 1 and has_conv_kernel(weight)
        self._padded_bias = functional.pad(bias.float(), (0, -len(bias) % _cpu_conv.GROUP))
        self._packed: dict[tuple[int, ...], list[Tensor]] = {}

    def forward(
        self, *maps: Tensor, coarse: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        channels, _, _, kernel = self.weight.shape
        stride = self.stride
        if not self.fused:
            x = functional.conv2d(joined(maps, coarse), self.weight, self.bias, stride, kernel // 2)
            x = functional.silu(x, inplace=True)
            return x if residual is None else x.add_(residual)

        batch, _, height, width = maps[0].shape
        sources = [(*self._in_rows(x, batch, height, width), 0) for x in maps]
        if coarse is not None:
            sources.insert(0, (*self._in_rows(coarse, batch, height / 2, width / 2), 1))
        layouts = [(x.shape[1], pitch, shift) for x, pitch, shift in sources]
        weights = self._weights_for(tuple(layout[0] for layout in layouts))
        shape = batch, channels, -(-height // stride), -(-width // stride)
        out = torch.empty(
            shape,
            dtype=self.weight.dtype,
            device=self.weight.device,
            memory_format=torch.channels_last,
        )
        pitch = 0
        if residual is not None:
            residual, pitch = self._in_rows(residual.expand(shape), batch, *shape[2:])

        if _native.on_gpu(out):
            _native.load("triton").conv_silu(
                *([x for x, _, _ in sources], layouts, weights, self._padded_bias),
                *(residual, pitch, out, (height, width), kernel, stride),
            )
        else:
            _cpu_conv.conv_silu(
                maps=sources,
                weight=self.weight,
                bias=self._padded_bias,
                residual=residual,
                residual_stride=pitch,
                out=out,
                height=height,
                width=width,
                stride=stride,
            )
        return out

    def _in_rows(self, x: Tensor, batch: int, height: float, width: float) -> tuple[Tensor, int]:
        """``x`` with its pixels evenly spaced, and that spacing."""
        n, channels, h, w = x.shape
        if (n, h, w, x.dtype, x.device) != (
            batch,
            height,
            width,
            self.weight.dtype,
            self.weight.device,
        ):
            raise ValueError(f"a {x.dtype} map of {list(x.shape)} on {x.device} does not fit here")
        by_image, by_channel, by_row, pitch = x.stride()
        dense = (by_channel == 1 or channels == 1) and (by_image == h * w * pitch or n == 1)
        if dense and by_row == w * pitch >= w * channels:
            return x, pitch
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2), channels

    def _weights_for(self, widths: tuple[int, ...]) -> list[Tensor]:
        if widths not in self._packed:
            parts = [part.permute(2, 3, 1, 0) for part in self.weight.split(list(widths), dim=1)]
            on_gpu = _native.on_gpu(self.weight)
            self._packed[widths] = (
                [part.clone(memory_format=torch.contiguous_format) for part in parts]
                if on_gpu
                else []
            )
        return self._packed[widths]
