import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest_plugins = ["tests.gpu.backends"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """Samples of public data sets, which may not be redistributed."""
    folder = Path(os.environ.get("IVYOLO_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real data: set IVYOLO_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in a process of its own."""

    def run(*arguments, fails=False, **options):
        command = [sys.executable, "-m", "ivyolo", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert (result.returncode != 0) == fails, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The YAML file of a small generated data set with rotated boxes."""
    from ivyolo.cli.demo_scenes import write_scenes

    return write_scenes(tmp_path_factory.mktemp("scenes"), train=96, val=16, size=(96, 64))


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """A run that has learned those scenes."""
    from ivyolo import TrainConfig, train

    out = tmp_path_factory.mktemp("trained")
    return train(TrainConfig(scenes, out, 30, batch_size=12, image_size=96, validate_every=15))
