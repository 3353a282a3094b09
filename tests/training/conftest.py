import pytest

from ivyolo.cli.demo_scenes import write_scenes
from ivyolo.model.config import SCALES, ScaleSpec
from ivyolo.training.recorder import Recorder


@pytest.fixture(scope="module", autouse=True)
def _narrow_scale():
    """A network of 25,000 parameters, for tests in which it need not learn."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SCALES, "narrow", ScaleSpec((12, 12, 12, 12, 16), (1, 1, 1, 1), 1, 6))
        yield


@pytest.fixture
def _no_final_files(monkeypatch):
    """Leaves out a run's last pictures and its calibration, which outlast a short run's steps."""
    monkeypatch.setattr(Recorder, "finish", lambda recorder, history: None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The YAML file of a few small scenes with upright boxes."""
    folder = tmp_path_factory.mktemp("tiny")
    return write_scenes(folder, train=7, val=3, size=(64, 48), rotated=False)
