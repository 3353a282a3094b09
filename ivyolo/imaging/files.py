"""Image files: decoded at their own depth and turned upright, or encoded."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from ivyolo._support.files import MEGABYTE, AnyPath, read_bytes
from ivyolo.errors import BrokenImageError, InputError

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

Encoded = AnyPath | bytes  # a file, or its content
Size = tuple[int, int]  # width, height

MOST_PIXELS = 64_000_000
TOO_LARGE = f"more than the limit of {MOST_PIXELS // 10**6} megapixels"
_LARGEST_FILE = 1024 * MEGABYTE
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG = 274
_NO_DATA_TAG = 42113  # GDAL's


class _Header(NamedTuple):
    size: Size  # as stored, before the image is turned upright
    orientation: int  # EXIF's, 1 to 8


def read_image(source: Encoded) -> np.ndarray:
    """Height x width (x channels), with colour in RGB order. No-data values become NaN."""
    try:
        content = source if isinstance(source, bytes) else read_bytes(source, _LARGEST_FILE)
    except InputError as error:
        raise BrokenImageError(str(error)) from None
    if content.startswith(_TIFF_SIGNATURES):
        with _open_tiff(source) as tiff:
            pages = _full_pages(tiff)
            if len(pages) == 1:
                return _decode_page(pages[0], source)
        raise BrokenImageError(
            f"{_name(source)}: has {len(pages)} pages, where one image is needed. Save each as a"
            " file, or give the file to `predict` or `Detector.stream`"
        )
    header = _header(io.BytesIO(content), source)
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        image = None
    if image is None:
        raise BrokenImageError(
            f"{_name(source)}: not an image, or one that is damaged or cut short"
        )
    return _upright(_swap_red_and_blue(image), header.orientation if header else 1)


def count_pages(path: AnyPath) -> int:
    """How many images the file holds. Only a TIFF file can hold several."""
    if not _is_tiff(path):
        return 1
    with _open_tiff(path) as tiff:
        return len(_full_pages(tiff))


def read_pages(path: AnyPath) -> Iterator[np.ndarray | BrokenImageError]:
    """Each image in a file as ``read_image`` would give it, or the error that reading it raised."""
    try:
        if not _is_tiff(path):
            yield read_image(path)
            return
        with _open_tiff(path) as tiff:
            for number, page in enumerate(_full_pages(tiff), start=1):
                try:
                    with _tiff_errors(f"{path}, page {number}"):
                        yield _decode_page(page, path)
                except BrokenImageError as error:
                    yield error
    except BrokenImageError as error:
        yield error


def read_size(path: AnyPath) -> Size:
    """The size of what ``read_image`` gives, from the header alone where that can be read."""
    if _is_tiff(path):
        with _open_tiff(path) as tiff:
            header: _Header | None = _page_header(_full_pages(tiff)[0], path)
    else:
        header = _header(path, path)
    if header is None:
        height, width = read_image(path).shape[:2]
        return width, height
    return header.size[::-1] if header.orientation >= 5 else header.size


def looks_readable(path: AnyPath) -> bool:
    """Whether the file starts like an image. It reads no pixels."""
    return cv2.haveImageReader(os.fsencode(path))  # type: ignore[arg-type]


def encode_image(image: np.ndarray, suffix: str, quality: int = 95) -> bytes:
    """An 8-bit RGB or grey image in the format of ``suffix``. ``quality`` is for JPEG."""
    settings = [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix.lower() in (".jpg", ".jpeg") else []
    return cv2.imencode(suffix, _swap_red_and_blue(image), settings)[1].tobytes()


def _swap_red_and_blue(image: np.ndarray) -> np.ndarray:
    """From OpenCV's BGR order to RGB, or back."""
    if image.ndim == 2 or image.shape[2] < 3:
        return image
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def _name(source: Encoded) -> str:
    return "the image bytes" if isinstance(source, bytes) else str(source)


def _as_file(source: Encoded) -> io.BytesIO | Path:
    return io.BytesIO(source) if isinstance(source, bytes) else Path(source)


def _upright(image: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        image = image.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        image = image[:, ::-1]
    return image[::-1] if orientation in (3, 4, 7, 8) else image


def _checked_header(size: Size, orientation: Any, source: Encoded) -> _Header:
    if size[0] * size[1] > MOST_PIXELS:
        raise BrokenImageError(f"{_name(source)}: {TOO_LARGE}")
    return _Header(size, int(orientation) if orientation in range(1, 9) else 1)


def _header(file: io.BytesIO | AnyPath, source: Encoded) -> _Header | None:
    """None for a header that Pillow does not know. Refuses a huge image."""
    try:
        with Image.open(file) as image:
            size = image.size
            orientation = image.getexif().get(_ORIENTATION_TAG) if "exif" in image.info else 1
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BrokenImageError(f"{_name(source)}: {TOO_LARGE}") from None
    except (OSError, ValueError, SyntaxError):
        return None
    return _checked_header(size, orientation, source)


def _is_tiff(path: AnyPath) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
            return file.read(4) in _TIFF_SIGNATURES
    except OSError as error:
        raise BrokenImageError(f"{path}: {error.strerror}") from None


@contextlib.contextmanager
def _open_tiff(source: Encoded) -> Iterator["TiffFile"]:
    import tifffile

    with _tiff_errors(_name(source)), tifffile.TiffFile(_as_file(source)) as tiff:
        yield tiff


@contextlib.contextmanager
def _tiff_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each of its codecs has errors of its own
        raise BrokenImageError(
            f"{name}: a TIFF image that is damaged or cut short ({error})"
        ) from None


def _full_pages(tiff: "TiffFile") -> list["TiffPage"]:
    """The pages that are neither thumbnails, overviews nor masks."""
    pages = [page.aspage() for page in tiff.pages]
    return [page for page in pages if not (page.is_reduced or page.is_mask)] or [pages[0]]


def _page_header(page: "TiffPage", source: Encoded) -> _Header:
    if page.samplesperpixel > 4 or page.imagedepth > 1:
        bands = max(page.samplesperpixel, page.imagedepth)
        raise BrokenImageError(f"{_name(source)}: has {bands} bands; save each camera's as a file")
    size = page.imagewidth, page.imagelength
    return _checked_header(size, page.tags.valueof(_ORIENTATION_TAG), source)


def _decode_page(page: "TiffPage", source: Encoded) -> np.ndarray:
    from tifffile import PHOTOMETRIC

    header = _page_header(page, source)
    image = page.asarray(maxworkers=1)
    if page.axes.startswith("S"):  # one plane for each channel
        image = np.moveaxis(image, 0, -1)
    if image.dtype == np.uint8 or image.dtype == bool:
        if page.photometric != PHOTOMETRIC.PALETTE and page.bitspersample < 8:
            image = image.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    elif _NO_DATA_TAG in page.tags:
        image = np.where(image == page.nodata, np.float32("nan"), image)

    decoded_as_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression in (6, 7)  # JPEG
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        colours = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        image = colours.T.astype(np.uint8)[image.astype(np.intp)]
    elif page.photometric == PHOTOMETRIC.MINISWHITE:
        image = 2**page.bitspersample - 1 - image if image.dtype != np.uint8 else 255 - image
    elif page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and not decoded_as_rgb:
        with Image.open(_as_file(source)) as other:  # CMYK and the like, which Pillow converts
            other.seek(page.treeindex[0])
            return np.asarray(other.convert("RGB"))
    return _upright(image, header.orientation)
