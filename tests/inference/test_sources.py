"""Images and folders as sources. Videos and cameras are tested in ``tests/imaging``."""

import numpy as np
import pytest
import tifffile

from ivyolo import InputError
from ivyolo.imaging.losses import Losses
from ivyolo.inference.sources import open_sources
from ivyolo.model.input_settings import ThermalLevels
from tests.data.support import write
from tests.imaging.support import levels


def test_folders_pair_by_name_and_go_on_with_one_camera(tmp_path, caplog):
    files = {"v/1.png": 1, "v/2.png": 2, "v/10.png": 10, "v/x/1.png": 7, "v/3.png": "broken"}
    write(tmp_path, files | {"i/1.tif": 101, "i/10.png": 110, "i/3.png": 103, "i/x/1.png": 107})
    losses = Losses()
    pairs = list(open_sources(tmp_path / "v", tmp_path / "i", losses=losses)[0])
    assert [pair.name for pair in pairs] == ["1", "2", "3", "10", "x/1"]
    assert levels(pairs) == [(1, 101), (2, None), (None, 103), (10, 110), (7, 107)]
    assert pairs[2].paths == (None, str(tmp_path / "i/3.png"))
    assert losses.counts == {"frames with no infrared image": 1, "unreadable images": 1}
    assert "2.png: has no infrared partner" in caplog.text


@pytest.mark.parametrize("source", ["i", "i/a.tif"])
def test_each_page_of_a_tiff_file_is_a_frame(tmp_path, source):
    (tmp_path / "i").mkdir()
    pages = np.array([7010, 7020], np.uint16)[:, None, None] * np.ones((8, 9), np.uint16)
    tifffile.imwrite(tmp_path / "i/a.tif", pages)
    pairs = list(open_sources(None, tmp_path / source, levels=ThermalLevels((7000, 7255)))[0])
    assert [pair.name for pair in pairs] == ["a_1", "a_2"]
    assert levels(pairs) == [(None, 10), (None, 20)]


def test_an_unusable_form_is_an_error_at_first_and_a_loss_later(tmp_path):
    photo = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)
    write(tmp_path, {"i/1.png": 1, "i/2.png": photo, "i/3.png": 3})
    losses = Losses()
    assert levels(open_sources(None, tmp_path / "i", losses=losses)[0]) == [(None, 1), (None, 3)]
    assert str(losses) == "unreadable images: 1"
    write(tmp_path, {"i/0.png": photo})
    with pytest.raises(InputError, match=r"0\.png: .*no known palette"):
        list(open_sources(None, tmp_path / "i")[0])


@pytest.mark.parametrize(
    ("visible", "infrared", "message"),
    [
        ("a.png", "v", "one kind"),
        ("gone", "v", "gone: no such"),
        ("v", "w", "no two images"),
        ("x.mp4", None, "x.mp4: cannot be opened"),
        ("a.png", "x.png", "x.png: not an image"),
    ],
)
def test_sources_that_do_not_go_together(tmp_path, visible, infrared, message):
    write(tmp_path, {"a.png": 1, "v/a.png": 1, "w/b.png": 1, "x.mp4": "no video", "x.png": "no"})
    with pytest.raises(InputError, match=message):
        open_sources(tmp_path / visible, infrared and tmp_path / infrared)
