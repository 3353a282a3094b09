import pytest

from tests.gpu.simulated_cuda import simulation


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """A simulated ``torch.cuda``, with an empty cache of choices."""
    with simulation(monkeypatch, tmp_path) as simulated:
        yield simulated
