"""Maps whose pixels are evenly spaced, which kernels read where they lie."""

from torch import Tensor


def with_pixel_stride(x: Tensor) -> tuple[Tensor, int]:
    """``x`` as a channels-last map or a slice of one, and the elements from a pixel to the next."""
    batch, channels, height, width = x.shape
    image_stride, channel_stride, row_stride, pixel_stride = x.stride()
    if (
        (channel_stride == 1 or channels == 1)
        and pixel_stride >= channels
        and row_stride == width * pixel_stride
        and (image_stride == height * row_stride or batch == 1)
    ):
        return x, pixel_stride
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2), channels


def with_strides(x: Tensor) -> tuple[Tensor, int, int]:
    """As :func:`with_pixel_stride`, for a kernel that also takes the stride of the images."""
    _, channels, height, width = x.shape
    image_stride, channel_stride, row_stride, pixel_stride = x.stride()
    if (channel_stride == 1 or channels == 1) and row_stride == width * pixel_stride:
        return x, pixel_stride, image_stride
    x, pixel_stride = with_pixel_stride(x)
    return x, pixel_stride, height * width * pixel_stride
