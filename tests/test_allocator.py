from types import SimpleNamespace

import pytest

from ivyolo import allocator

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@pytest.mark.parametrize(
    ("answer", "expected"), [(1, [M_MMAP_THRESHOLD, M_TRIM_THRESHOLD]), (0, [M_MMAP_THRESHOLD])]
)
def test_a_refused_threshold_leaves_the_allocator_alone(answer, expected, monkeypatch):
    asked = []

    def mallopt(setting, value):
        asked.append(setting)
        return answer

    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "2.31"))
    monkeypatch.setattr(allocator.ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=mallopt))
    assert allocator.keep_freed_memory() == bool(answer)
    assert asked == expected
