"""Cameras whose images differ in size or in view."""

import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.imaging.points import fit_homography
from ivyolo.imaging.registration import (
    Registration,
    WrongSizeError,
    as_homography,
    homography_as_yaml,
    with_sizes,
)
from ivyolo.model.input_settings import Homography
from tests.data.support import voc, write

FLIR = [0.4, 0, -60, 0, 0.4, -56, 0, 0, 1]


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


def test_a_homography_serves_only_the_sizes_that_it_is_for():
    thermal, sizes = (640, 512), [(720, 480), (2048, 1536), (1800, 1600), (1280, 1024)]
    bare = as_homography(FLIR)
    for size in ((720, 480), (1280, 1024)):
        with pytest.raises(WrongSizeError, match=r"a\.jpg: .*leaves much of the infrared view"):
            Registration.between(size, thermal, bare, "a.jpg")
    tied = with_sizes(bare, [(size, thermal) for size in sizes])
    assert Registration.between((1800, 1600), thermal, tied, "a.jpg").size == thermal
    with pytest.raises(WrongSizeError, match=r"2048x1536 .* is for 1800x1600 and 640x512"):
        Registration.between((2048, 1536), thermal, tied, "a.jpg")


@pytest.mark.parametrize(
    "text",
    [
        "0.4\t0\t-60\r\n0\t0.4\t-56\r\n\r\n0\t0\t1\r\n",
        "\ufeff4e-1,0,-60\n0,.4,-56\n0,0,1",
        "[[ 0.4 0. -60.]\n [0. 0.4 -56.]\n [0. 0. 1.]]",
        "homography: 0.4 0 -60 0 0.4 -56 0 0 1",
        f"homography: {{matrix: {FLIR}}}",
    ],
)
def test_a_homography_file_reads_alike_however_it_is_saved(tmp_path, text):
    assert as_homography(write(tmp_path, {"h.txt": text}) / "h.txt") == Homography(FLIR)


def test_a_homography_file_keeps_its_sizes(tmp_path):
    homography = Homography([*FLIR[:6], 1e-7, 0, 1], (1800, 1600), (640, 512))
    write(tmp_path, {"h.yaml": homography_as_yaml(homography)})
    assert as_homography(str(tmp_path / "h.yaml")) == homography
