"""Lining up two cameras from unlabelled pairs."""

import cv2
import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.cli.register import register
from ivyolo.imaging.registration import as_homography
from tests.data.support import write
from tests.imaging.support import encode

SIDE = 360  # of a scene, which the visible camera sees whole
THERMAL_SIZE = (160, 128)


def scene(seed):
    """Patches whose brightness in one camera says nothing of that in the other."""
    random = np.random.default_rng(seed)
    visible, infrared = np.full((2, SIDE, SIDE), 110, np.uint8)
    for _ in range(90):
        box = random.uniform(0, SIDE, 2), random.uniform(8, 60, 2), random.uniform(0, 180)
        for image in (visible, infrared):
            if random.random() < 0.8:
                corners = cv2.boxPoints(box).astype(np.int32)
                cv2.fillConvexPoly(image, corners, int(random.integers(256)), cv2.LINE_AA)
    night = visible / 12 + random.normal(3, 1, visible.shape)
    return night.clip(0, 255).astype(np.uint8), infrared


def rig(zoom, degrees, shift, stretch=1):
    """Visible pixel indices to infrared ones."""
    scale = zoom * THERMAL_SIZE[0] / SIDE
    matrix = np.vstack([cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), degrees, scale), [0, 0, 1]])
    matrix[:2, 2] += np.divide(THERMAL_SIZE, 2) - SIDE / 2 + shift
    return np.diag([1, stretch, 1]) @ matrix


def pairs(matrix, count=3, infrared_seed=0):
    for index in range(count):
        thermal = cv2.GaussianBlur(scene(infrared_seed + index)[1], (0, 0), 1)
        yield scene(index)[0], cv2.warpPerspective(thermal, matrix, THERMAL_SIZE)


def write_folders(root, images):
    for index, (visible, infrared) in enumerate(images):
        write(root, {f"visible/{index}.png": visible, f"infrared/{index}.png": infrared})
    return root


def worst_error(path, matrix):
    """In infrared pixels, at the corners of what both cameras see."""
    corners = np.array([[[0, 0], [160, 0], [0, 128], [160, 128]]], float)
    in_visible = cv2.perspectiveTransform(corners, np.linalg.inv(matrix)).clip(0, SIDE)
    fitted = cv2.perspectiveTransform(in_visible + 0.5, np.asarray(as_homography(path))) - 0.5
    return np.abs(fitted - cv2.perspectiveTransform(in_visible, matrix)).max()


@pytest.mark.parametrize(
    "matrix",
    [rig(2.9, -4, (30, -20)), rig(0.6, 3, (9, 5)), rig(1.3, 1, (-8, 3), stretch=1.06)],
    ids=["narrower", "wider", "stretched"],
)
def test_it_finds_a_known_warp(tmp_path, matrix):
    register(write_folders(tmp_path / "data", pairs(matrix)), tmp_path / "cameras.yaml")
    assert worst_error(tmp_path / "cameras.yaml", matrix) < 1
    homography = as_homography(tmp_path / "cameras.yaml")
    assert (homography.visible_size, homography.infrared_size) == ((SIDE, SIDE), THERMAL_SIZE)
    assert cv2.imread(str(tmp_path / "cameras.jpg")).std() > 20


def test_two_videos(tmp_path):
    matrix = rig(1.5, 2, (5, 5))
    visible, infrared = zip(*pairs(matrix), strict=True)
    paths = encode(tmp_path / "v.mkv", visible), encode(tmp_path / "i.mkv", infrared)
    register(out=tmp_path / "h.yaml", visible=str(paths[0]), infrared=str(paths[1]))
    assert worst_error(tmp_path / "h.yaml", matrix) < 1


@pytest.mark.parametrize("blank", [False, True])
def test_it_says_when_it_is_not_sure(tmp_path, blank):
    unrelated = [(v, i * (not blank)) for v, i in pairs(rig(1.2, 0, 0), infrared_seed=50)]
    write_folders(tmp_path, unrelated)
    with pytest.raises(InputError, match=r"not sure.*h\.jpg"):
        register(None, tmp_path / "h.yaml", str(tmp_path / "visible"), str(tmp_path / "infrared"))
    assert not (tmp_path / "h.yaml").exists()


def test_points_take_their_sizes_from_a_pair(tmp_path):
    write(tmp_path, {"p.txt": "0 0 5 7\n10 0 25 7\n10 10 25 27\n0 10 5 27", "v.png": 1, "i.png": 2})
    images = {"visible": str(tmp_path / "v.png"), "infrared": str(tmp_path / "i.png")}
    register(tmp_path / "p.txt", tmp_path / "h.yaml", **images)
    homography = as_homography(tmp_path / "h.yaml")
    np.testing.assert_allclose(homography, [[2, 0, 5], [0, 2, 7], [0, 0, 1]], atol=1e-6)
    assert homography.visible_size == (80, 64)
    with pytest.raises(InputError, match="already in use"):
        register(tmp_path / "p.txt", tmp_path / "h.yaml")


def test_real_cameras(real_data, tmp_path):
    register(real_data / "flir_unregistered", tmp_path / "h.yaml")
    assert np.diag(as_homography(tmp_path / "h.yaml"))[:2] == pytest.approx(0.405, abs=0.006)
