"""Thermal depth, the forms that images come in, and cameras that differ."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.imaging.images import as_infrared, as_visible, read_size
from ivyolo.imaging.registration import as_homography, fit_homography
from tests.data.support import voc, write

RAMP = np.tile(np.linspace(6000, 8300, 80), (64, 1))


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


def test_a_small_warm_thing_in_a_flat_scene_shows():
    image = np.full((256, 256), 7000, np.uint16)
    assert as_infrared(image).max() == 0
    image[9:14, 9:14] = 7100
    assert as_infrared(image)[11, 11] == 255


def test_every_form_of_an_image_is_the_same_image(tmp_path):
    rgb = np.random.default_rng(0).integers(20, 200, (8, 9, 3), np.uint8)
    grey, tensor = rgb[..., 0], torch.from_numpy(rgb)
    write(tmp_path, {"rgb.png": rgb[..., ::-1], "grey.png": np.dstack([grey] * 3)})
    for form in (
        tmp_path / "rgb.png",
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


def test_a_header_gives_the_size_that_decoding_does(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert read_size(tmp_path / "a.jpg") == as_visible(tmp_path / "a.jpg").shape[1::-1] == (20, 30)


def test_equal_aspects_are_resized_and_labels_follow(tmp_path):
    files = {"visible/a.png": np.zeros((128, 160), np.uint8), "infrared/a.png": 9}
    write(tmp_path, files | {"labels/a.xml": voc(("cat", 10, 8, 30, 24), size=(80, 64))})
    (sample,) = open_dataset(tmp_path)
    assert (sample.infrared.shape, sample.boxes.tolist()) == ((128, 160), [[40, 32, 40, 32, 0]])
    write(tmp_path, {"labels/a.xml": voc(("cat", 10, 8, 30, 24))})
    with pytest.raises(InputError, match="labels_from"):
        open_dataset(tmp_path)[0]


def test_unequal_views_need_a_homography(tmp_path):
    visible = np.zeros((300, 300), np.uint8)
    visible[52:100, 60:120] = 255  # three times the infrared's scale, and shifted by (30, 28)
    files = {
        "visible/a.png": visible,
        "infrared/a.png": 9,
        "labels/a.xml": voc(("cat", 60, 52, 120, 100), size=(300, 300)),
    }
    points = [
        (x, y, (x - 30) / 3, (y - 28) / 3)
        for x, y in ((0, 0), (300, 9), (290, 280), (5, 250), (99, 99))
    ]
    write(
        tmp_path,
        files | {"p.csv": "vx;vy;ix;iy\n" + "\n".join(";".join(map(str, p)) for p in points)},
    )
    with pytest.raises(InputError, match=r"a\.png: the visible image is 300x300.*register"):
        open_dataset(tmp_path)[0]

    matrix, errors = fit_homography(tmp_path / "p.csv")
    assert errors.max() < 1e-3
    write(tmp_path, {"d.yaml": f"homography: {matrix.tolist()}"})
    (sample,) = open_dataset(tmp_path / "d.yaml")
    assert sample.boxes[0].tolist() == pytest.approx([20, 16, 20, 16, 0], abs=1e-3)
    weights = sample.visible[..., 0] / sample.visible[..., 0].sum()
    centre = [
        (weights.sum(axis) * (np.arange(weights.shape[1 - axis]) + 0.5)).sum() for axis in (0, 1)
    ]
    assert centre == pytest.approx([20, 16], abs=0.05)


@pytest.mark.parametrize(
    "value", ["1 2 3", [[1, 0, 0], [2, 0, 0], [0, 0, 1]], "nan " * 9, {"a": 1}]
)
def test_a_bad_homography_is_refused(value):
    with pytest.raises(InputError, match="homography"):
        as_homography(value)


def test_points_on_a_line_are_refused(tmp_path):
    write(tmp_path, {"p.txt": "\n".join(f"{n} {n} {n} {2 * n}" for n in range(5))})
    with pytest.raises(InputError, match="lie on a line"):
        fit_homography(tmp_path / "p.txt")
