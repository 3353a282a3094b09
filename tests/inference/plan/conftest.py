import pytest
import torch

from ivyolo.ops import _native


@pytest.fixture(params=["avx2", "widest"])
def instruction_set(request):
    widest = {"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0)
    _native.load("cpu").limit_isa(min(widest, 1) if request.param == "avx2" else widest)
    yield
    _native.load("cpu").limit_isa(widest)
