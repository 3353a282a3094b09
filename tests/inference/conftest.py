import logging

import pytest

from ivyolo import Detector
from ivyolo.data import open_dataset
from ivyolo.model.checkpoint import Checkpoint


@pytest.fixture(scope="session")
def checkpoint(trained):
    return Checkpoint.load(trained.last)


@pytest.fixture(scope="session")
def detector(checkpoint):
    return Detector(checkpoint, device="cpu", precision="float32")


@pytest.fixture(scope="session")
def samples(scenes):
    return list(open_dataset(scenes))


@pytest.fixture(scope="session")
def sample(samples):
    return max(samples, key=lambda sample: len(sample.boxes))


@pytest.fixture(scope="module")
def without_debug_logs():
    """pytest's log handlers make torch format its traces, which slows an export severalfold."""
    logging.disable(logging.DEBUG)
    yield
    logging.disable(logging.NOTSET)
