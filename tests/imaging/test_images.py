"""The forms that images come in."""

import io
import subprocess
import sys

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from ivyolo import InputError
from ivyolo.imaging.files import read_size
from ivyolo.imaging.images import as_infrared, as_visible
from tests.data.support import write

RAMP = np.tile(np.linspace(6000, 8300, 80), (64, 1))
RGB = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("a.png", RAMP.astype(np.uint16)),
        ("a.png", np.dstack([RAMP.astype(np.uint16)] * 3)),
        ("a.tiff", (RAMP / 100 - 90).astype(np.float32)),
        ("a.tiff", (RAMP / 65535).astype(np.float32)),
    ],
)
def test_raw_thermal_keeps_its_contrast_despite_hot_pixels(tmp_path, name, image):
    image = image.copy()
    image[3::7, 2::7] = 65535 if image.dtype == np.uint16 else np.inf
    image[30] = 0 if image.dtype == np.uint16 else np.nan  # a dead line
    grey = as_infrared(write(tmp_path, {name: image}) / name)
    assert np.abs(grey[0] - np.linspace(0, 255, 80)).max() < 2
    assert np.array_equal(grey, as_infrared(image))


def test_every_form_of_an_image_is_the_same_image(tmp_path):
    rgb = np.random.default_rng(0).integers(20, 200, (8, 9, 3), np.uint8)
    grey, tensor = rgb[..., 0], torch.from_numpy(rgb)
    write(tmp_path, {"rgb.png": rgb[..., ::-1], "grey.png": np.dstack([grey] * 3)})
    for form in (
        tmp_path / "rgb.png",
        (tmp_path / "rgb.png").read_bytes(),
        bytearray((tmp_path / "rgb.png").read_bytes()),
        Image.fromarray(rgb),
        rgb.astype(np.uint16),
        rgb.astype(np.float32),
        rgb / 255,
        tensor,
        tensor.permute(2, 0, 1) / 255,
        rgb.astype(np.uint16) * 257,
    ):
        assert np.array_equal(as_visible(form), rgb)
    for form in (str(tmp_path / "grey.png"), grey[..., None], grey / 255, tensor[None, ..., 0]):
        assert np.array_equal(as_infrared(form), grey)


def test_bad_images_are_named(tmp_path):
    whole = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8))[
        1
    ].tobytes()
    write(tmp_path, {"cut.jpg": whole[:-300], "empty.png": b"", "huge.pgm": b"P5 9000 9000 255 "})
    for name, cause in {
        "cut.jpg": "cut short",
        "empty.png": "not an image",
        "huge.pgm": "64 megapixels",
        "gone.png": "No such file",
    }.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            as_visible(tmp_path / name)
    with pytest.raises(InputError, match="infrared has shape"):
        as_infrared(np.zeros((2, 1, 8, 8)))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright_as_a_file_and_as_a_pil_image(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(path, exif=exif, lossless=True)
    with Image.open(path) as image, Image.open(path) as other:
        expected = ImageOps.exif_transpose(other)
        assert read_size(path) == expected.size == ((16, 24) if orientation > 4 else (24, 16))
        assert np.array_equal(as_visible(image), expected)
        assert np.abs(as_visible(path) - np.asarray(expected, int)).max() <= 2


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, ".png") for mode in ("P", "1", "LA", "RGBA")]
    + [(mode, ".tif") for mode in ("P", "1", "LA", "CMYK", "YCbCr")],
)
def test_every_pil_mode_gives_what_its_file_gives(tmp_path, mode, suffix):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / f"a{suffix}")
    for form in (image, tmp_path / f"a{suffix}"):
        assert np.abs(as_visible(form) - np.asarray(image.convert("RGB"), int)).max() <= 1


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_visible_images_are_scaled_from_their_depth(bits, dtype):
    assert np.array_equal(as_visible(np.rint(RGB * ((2**bits - 1) / 255)).astype(dtype)), RGB)


def test_a_dark_image_spread_over_16_bits_stays_dark():
    assert np.array_equal(as_visible((RGB // 20).astype(np.uint16) * 257), RGB // 20)


@pytest.mark.parametrize(
    "image",
    [
        (RGB / 255 - 0.45) / 0.225,
        (RGB / 510 + 0.05) / 0.225,  # normalised, and so bright that nothing is negative
        RGB / 127.5 - 1,
        RGB - 114.0,
        (RGB.astype(np.int16) - 128).astype(np.int8),
    ],
)
def test_normalised_visible_images_are_refused(image):
    with pytest.raises(InputError, match=r"visible: has values from .* normalised"):
        as_visible(image)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_fourth_channel_is_infrared_unless_it_is_transparency(tmp_path, name):
    thermal = RGB[::-1, :, 0]
    stacked = np.dstack([RGB, thermal])
    Image.fromarray(stacked).save(tmp_path / name)
    for form in (tmp_path / name, stacked, torch.from_numpy(stacked).permute(2, 0, 1) / 255):
        assert np.array_equal(as_visible(form), RGB)
        assert np.array_equal(as_infrared(form), thermal)
    alpha = np.where(thermal > 50, 255, 0).astype(np.uint8)
    assert np.array_equal(as_infrared(np.dstack([thermal] * 3 + [alpha])), thermal)
    with pytest.raises(InputError, match="no known palette"):
        as_infrared(np.dstack([RGB, alpha]))


def tiff(image, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, image, **options)
    return file.getvalue()


def test_tiff_files_as_other_tools_write_them():
    raw = RAMP.astype(np.uint16)
    holed, alpha = raw.copy(), np.full_like(raw, 65535)
    holed[:9], alpha[:9] = 5800, 0  # too near the scene's values to be told from them
    overview = io.BytesIO()
    with tifffile.TiffWriter(overview) as writer:
        writer.write(raw)
        writer.write(raw[::2, ::2], subfiletype=1)
    for content in (
        tiff(holed, extratags=[(42113, "s", 0, "5800")]),
        tiff(np.dstack([holed, alpha]), photometric="minisblack", extrasamples=["unassalpha"]),
        tiff(raw, compression="zstd"),
        tiff(raw, compression="lzw", predictor=True, tile=(16, 16), byteorder=">", bigtiff=True),
        tiff(RAMP.astype(np.float16)),
        tiff(65535 - raw, photometric="miniswhite"),
        overview.getvalue(),
    ):
        assert np.abs(as_infrared(content)[30] - np.linspace(0, 255, 80)).max() < 2
    planes = RGB.transpose(2, 0, 1).astype(np.uint16) * 257
    assert np.array_equal(as_visible(tiff(planes, photometric="rgb", planarconfig="separate")), RGB)


def test_tiff_files_that_are_not_one_image_are_refused():
    for content, cause in (
        (tiff(np.zeros((2, 8, 8), np.uint8)), "2 pages"),
        (
            tiff(np.zeros((8, 8, 5), np.uint8), photometric="minisblack", planarconfig="contig"),
            "5 bands",
        ),
        (tiff(RAMP, compression="zlib")[:-50], "cut short"),
        (b"II*\0", "cut short"),
    ):
        with pytest.raises(InputError, match=f"the image bytes: .*{cause}"):
            as_infrared(content)


def test_importing_adds_no_warnings_filter():
    program = """
import warnings, cv2, numpy, PIL.Image
before = list(warnings.filters)
import ivyolo.imaging.files
assert warnings.filters == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
