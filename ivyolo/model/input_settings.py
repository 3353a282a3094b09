"""How pixels reach the network. These settings are stored with the weights."""

from ivyolo.errors import InputError

MULTIPLE = 32  # the coarsest stride, which divides both sides of an input
LARGEST_IMAGE_SIZE = 8192


def check_image_size(image_size: int) -> int:
    if not isinstance(image_size, int) or not MULTIPLE <= image_size <= LARGEST_IMAGE_SIZE:
        raise InputError(
            f"image_size must be from {MULTIPLE} to {LARGEST_IMAGE_SIZE}, not {image_size}"
        )
    return image_size
