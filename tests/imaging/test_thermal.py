"""Raw thermal values and false colour become levels."""

import cv2
import numpy as np
import pytest
import torch
from matplotlib import colormaps

from ivyolo import InputError
from ivyolo.imaging import thermal, thermal_reference
from ivyolo.imaging.images import as_infrared
from ivyolo.model.input_settings import Homography, InputSettings, ThermalLevels

RAMP = np.tile(np.linspace(7000, 7550, 96), (64, 1))
LEVELS = np.linspace(0, 255, 96)


def padded(value, where=np.s_[:8], image=RAMP):
    image = image.copy()
    image[where] = value
    return image


def with_telemetry(rows):
    words = np.random.default_rng(0).integers(0, 65535, (2, 96))
    words[1, 40:] = 0
    return padded(words, rows)


def with_targets(side):
    """Hundredths of a kelvin: noise, a spot 0.3 K warmer and one 15 K warmer."""
    image = np.random.default_rng(0).normal(27000, 5, (256, 320))
    image[50 : 50 + side, 50 : 50 + side] += 30
    image[150 : 150 + side, 150 : 150 + side] += 1500
    return image.astype(np.uint16)


DAMAGED = {
    "stuck pixels": padded(65535, np.s_[3::7, 2::7]).astype(np.uint16),
    "dead line": padded(0, 20).astype(np.uint16),
    "zero padding": padded(0).astype(np.uint16),
    "mostly padding": padded(0, np.s_[:28], padded(0, np.s_[40:])).astype(np.uint16),
    "white padding": padded(65535).astype(np.uint16),
    "a hole": padded(-9999, np.s_[5:20, 30:60]).astype(np.int16),
    "absolute zero": padded(-273.15, image=RAMP / 300).astype(np.float32),
    "nan and zero": padded(np.nan, np.s_[50:], padded(0)).astype(np.float32),
    "infinity": padded(np.inf).astype(np.float32),
    "lowest float": padded(np.finfo(np.float32).min).astype(np.float32),
    "telemetry below": with_telemetry(np.s_[-2:]).astype(np.uint16),
    "telemetry above": padded(0, np.s_[50:], with_telemetry(np.s_[:2])).astype(np.uint16),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_scene_keeps_its_contrast_beside_what_is_not_scene(name):
    row = as_infrared(DAMAGED[name])[33]
    assert np.abs(row - LEVELS).max() < 2
    assert len(set(row)) == 96


def test_the_outer_rows_count_where_they_are_scene():
    assert np.abs(as_infrared(RAMP.T)[:, 5] - LEVELS).max() < 1


def test_masked_pixels_are_no_data():
    grey = as_infrared(np.ma.masked_equal(padded(6900), 6900))
    assert np.abs(grey[33] - LEVELS).max() < 1


@pytest.mark.parametrize("side", [2, 4, 12])
def test_a_small_hot_target_is_far_brighter_than_a_lukewarm_one(side):
    grey = as_infrared(with_targets(side))
    assert grey[150, 150] >= 254
    assert np.median(grey) + 50 < grey[50 : 50 + side, 50 : 50 + side].mean() < 195


def test_a_small_warm_thing_in_a_flat_scene_shows():
    image = np.full((256, 256), 7000, np.uint16)
    assert as_infrared(image).max() == 0
    image[9:14, 9:14] = 7100
    assert as_infrared(image)[11, 11] == 255


def test_a_fixed_range_and_black_hot():
    raw = np.array([[np.nan, 6000, 7000, 7200, 8000, 9000]])
    levels = ThermalLevels(range=(7000, 8000))
    assert as_infrared(raw, levels).tolist() == [[0, 0, 0, 51, 255, 255]]
    assert as_infrared(raw[:, 1:], levels.updated({"black_hot": True})).tolist() == [
        [255, 255, 204, 0, 0]
    ]
    grey = np.array([[0, 55]], np.uint8)
    assert as_infrared(grey, levels).tolist() == [[0, 55]]
    assert as_infrared(grey, ThermalLevels(black_hot=True)).tolist() == [[255, 200]]


@pytest.mark.parametrize("fixed_range", [None, (7100, 7400)])
def test_the_exportable_form_gives_the_same_levels(fixed_range):
    others = [with_targets(3), RAMP.T, RAMP[:9], np.full((40, 40), 5.0), np.full((9, 9), np.nan)]
    for raw in [*DAMAGED.values(), *others, padded(7.0, np.s_[9:12, 9:12], np.zeros((300, 700)))]:
        exported = thermal_reference.to_levels(torch.tensor(raw.astype(np.float32)), fixed_range)
        assert np.abs(exported.numpy() - thermal.to_levels(raw, fixed_range)).max() <= 1


GREY = np.tile(LEVELS.round().astype(np.uint8), (64, 1))


@pytest.mark.parametrize("name", ["jet", "turbo", "inferno", "viridis", "rainbow"])
def test_false_colour_is_mapped_back_to_levels(name):
    coloured = colormaps[name](GREY, bytes=True)[..., :3]
    jpeg = cv2.imencode(".jpg", coloured[..., ::-1])[1].tobytes()
    for form in (coloured, coloured / 255, coloured.astype(np.uint16) * 257, jpeg):
        assert np.abs(as_infrared(form) - LEVELS).mean() < 4


def test_a_known_palette_comes_back_exactly_unless_luma_is_asked_for():
    coloured = cv2.applyColorMap(GREY, cv2.COLORMAP_JET)[..., ::-1].copy()
    for palette in ("auto", "jet"):
        assert np.array_equal(as_infrared(coloured, ThermalLevels(palette=palette)), GREY)
    luma = as_infrared(coloured, ThermalLevels(palette="luma"))
    assert np.abs(luma - coloured @ [0.299, 0.587, 0.114]).max() < 1


def through(*colours):
    stops = np.linspace(0, 255, len(colours))
    channels = [np.interp(GREY, stops, channel) for channel in zip(*colours, strict=True)]
    return np.dstack(channels).astype(np.uint8)


def test_an_unknown_palette_is_used_only_if_it_is_like_iron():
    iron = through((0, 0, 20), (120, 0, 155), (225, 60, 40), (255, 170, 0), (255, 255, 230))
    assert (np.diff(as_infrared(iron)[0].astype(int)) > 0).all()
    bands = through((0, 0, 0), (220, 0, 220), (0, 0, 160), (0, 230, 230), (0, 100, 0), (230, 0, 0))
    arctic = through((10, 10, 140), (50, 200, 250), (90, 100, 100), (200, 90, 10), (255, 240, 130))
    for coloured in (bands, arctic):
        with pytest.raises(InputError, match=r"no known palette.*luma"):
            as_infrared(coloured)


@pytest.mark.parametrize(("blur", "palette"), [(2.5, "auto"), (1.2, "jet")])
def test_a_palette_comes_back_from_a_detailed_and_compressed_image(blur, palette):
    """Where every pixel differs much from the next, the palette has to be named."""
    noise = np.random.default_rng(0).normal(128, 140 * blur, (128, 160))
    grey = cv2.GaussianBlur(noise, (0, 0), blur).clip(0, 255).astype(np.uint8)
    jpeg = cv2.imencode(".jpg", cv2.applyColorMap(grey, cv2.COLORMAP_JET))[1].tobytes()
    colours = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)[:8, :, None].astype(int)
    jet = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[None], cv2.COLORMAP_JET)[0]
    nearest = np.square(colours - jet).sum(3).argmin(2)
    assert np.array_equal(as_infrared(jpeg, ThermalLevels(palette=palette))[:8], nearest)


def test_settings_survive_json_and_refuse_nonsense():
    settings = InputSettings(ThermalLevels((1, 2), True, "jet"), Homography(np.eye(3), (4, 3)))
    assert InputSettings.from_json(settings.to_json()) == settings
    assert InputSettings.from_json({}) == InputSettings()
    for changes in (
        {"range": (2, 1)},
        {"range": "x"},
        {"black_hot": "no"},
        {"palette": "x"},
        {1: 2},
    ):
        with pytest.raises(InputError):
            ThermalLevels().updated(changes)
