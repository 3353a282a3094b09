"""Timing contenders side by side.

A shared machine has slow spells. So the contenders take turns in short rounds, each round gives one
ratio for each peer, and the report is the median of those ratios with their spread.
"""

import contextlib
import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

OURS = "ivyolo"
_TURN_SECONDS = 0.02  # a contender repeats its call for at least this long in each round
_PAUSE_SECONDS = 0.01  # lets the previous contender's threads stop spinning


@dataclass(frozen=True)
class Options:
    device: torch.device
    cache: Path  # for exported networks and generated data
    quick: bool = False  # tiny inputs and few rounds: a check that everything runs
    data: Path | None = None  # with `weights`, for the chart of accuracy against time
    weights: tuple[Path, ...] = ()


@dataclass
class Race:
    """Calls that do the same job, and whose results have been checked. Ours comes first."""

    row: str
    contenders: dict[str, Callable[[], object]]
    case: str = ""  # the cases of one row are pooled in its table
    rounds: int = 11
    notes: dict[str, str] = field(default_factory=dict)  # by contender


@dataclass(frozen=True)
class Entry:
    """A benchmark that is built only if it is run, since building may compile or export."""

    table: str
    name: str
    races: Callable[[], Iterator[Race]]
    headline: bool = False  # runs first
    slow: bool = False  # takes minutes to build, so it runs after the other headlines
    environment: dict[str, str] = field(default_factory=dict)  # if any, it gets its own process


def run(race: Race, options: Options) -> dict[str, list[float]]:
    """Each contender's seconds a call, in each round."""
    wait = torch.cuda.synchronize if options.device.type == "cuda" else lambda: None

    def seconds(call: Callable[[], object], repeats: int = 1) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - start) / repeats

    # Every contender was called once to be checked. More calls let a quick one tune and capture.
    once = {name: seconds(call) for name, call in race.contenders.items()}
    for name, call in race.contenders.items():
        if once[name] < 0.5:
            once[name] = min(seconds(call) for _ in range(3))
    rounds = 1 if options.quick else 3 if sum(once.values()) > 1.5 else race.rounds

    names = list(race.contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for name in names[first % len(names) :] + names[: first % len(names)]:
            call = race.contenders[name]
            time.sleep(_PAUSE_SECONDS)
            if once[name] > 0.1:
                times[name].append(seconds(call))
                continue
            call()  # wakes its threads and warms the caches
            repeats = max(1, round(_TURN_SECONDS / 3 / once[name]))
            times[name].append(statistics.median(seconds(call, repeats) for _ in range(3)))
    return times


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def peak_megabytes(call: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def peak() -> float:
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    call()
    return peak() - before
