"""Choosing between our GPU paths and torch's by trying them on the user's card.

At its first use each path is run, compared with torch's, and timed. The fastest one that is right
is remembered in a file for that card and those versions of the software.
"""

import contextlib
import functools
import hashlib
import json
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ivyolo import __version__
from ivyolo._support.cuda_graphs import capture_lock
from ivyolo._support.files import write_json
from ivyolo._support.float32 import exact_float32

Candidate = Callable[[], Sequence[Tensor]]
Timer = Callable[[Candidate], float]

# How far a path may be from torch's, as a share of the largest value. This tells a broken kernel
# from a working one; the tests hold the kernels to much less.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}

TORCH = "torch"  # the name of the path that the others are checked against

_ROUNDS = 3
_CALLS_PER_ROUND = 5
_CYCLES_TO_QUEUE_A_ROUND = 5_000_000


class Choice(NamedTuple):
    """The outcome of one trial. Each candidate has either a time or a failure."""

    winner: str
    microseconds: dict[str, float]
    failures: dict[str, str]


_recorded: ContextVar[dict[str, str] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording(earlier: Mapping[str, str] | None = None) -> Iterator[dict[str, str]]:
    """Collect the choices that this thread uses within the block, as a dict that JSON can hold.

    Choices in ``earlier`` are followed in place of the cache, so that a run repeats exactly.
    """
    choices = dict(earlier or {})
    token = _recorded.set(choices)
    try:
        yield choices
    finally:
        _recorded.reset(token)


def device_time(candidate: Candidate) -> float:
    """Microseconds that a call keeps the GPU busy, which is its cost within a CUDA graph."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU spins while the calls are queued, so that it does not wait for Python between them.
    torch.cuda._sleep(_CYCLES_TO_QUEUE_A_ROUND)
    start.record()
    for _ in range(_CALLS_PER_ROUND):
        candidate()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / _CALLS_PER_ROUND


def wall_time(candidate: Candidate) -> float:
    """Microseconds that a call takes, with the time that Python spends launching it."""
    stream = torch.cuda.current_stream()
    stream.synchronize()
    start = time.perf_counter()
    candidate()
    stream.synchronize()
    return (time.perf_counter() - start) * 1e6


def choose(
    device: torch.device,
    key: str,
    candidates: Callable[[], Mapping[str, Candidate]],
    tolerance: float,
    timer: Timer = device_time,
) -> str:
    """The name of the fastest candidate that gives the first candidate's results.

    ``key`` names the job, as ``"kind: details"``. ``candidates`` is called only if the job is new
    on this card. A candidate that raises or differs loses, with one warning for each kind of job.
    A job that is new during a graph capture, where nothing can be run, gets the first candidate.
    """
    recorded = _recorded.get()
    if recorded is not None and key in recorded:
        return recorded[key]
    known = choices(device)
    if key not in known:
        with torch.cuda.device(device.index):
            # Asked before taking the lock, which autograd's thread could never get in a capture.
            if torch.cuda.is_current_stream_capturing():
                return next(iter(candidates()))
            with capture_lock:
                if key not in known:  # another thread may have held the lock for the same job
                    known[key] = _try_all(candidates(), tolerance, timer)
                    _save(device)
        for failure in known[key].failures.values():
            report_fallback(key.partition(":")[0], failure)
    if recorded is not None:
        recorded[key] = known[key].winner
    return known[key].winner


def run_best(
    device: torch.device,
    key: str,
    paths: Mapping[str, Candidate],
    tolerance: float,
    timer: Timer = device_time,
) -> Sequence[Tensor]:
    """Run the one of ``paths`` that :func:`choose` picks. The first is named ``TORCH``."""
    winner = choose(device, key, lambda: paths, tolerance, timer)
    if winner != TORCH and winner in paths:  # a recording may come from another card
        with falling_back(device, key):
            return paths[winner]()
    return paths[TORCH]()


@contextlib.contextmanager
def falling_back(device: torch.device, key: str) -> Iterator[None]:
    """If a remembered winner fails in this block, warn, choose ``TORCH`` from now on, and go on."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        report_fallback(key.partition(":")[0], cause)
        choices(device)[key] = Choice(TORCH, {}, {"ivyolo": cause})
        if (recorded := _recorded.get()) is not None:
            recorded[key] = TORCH


def _try_all(candidates: Mapping[str, Candidate], tolerance: float, timer: Timer) -> Choice:
    (trusted_name, trusted), *others = candidates.items()
    with exact_float32():
        expected = trusted()
    microseconds = {trusted_name: _median_time(trusted, timer)}
    failures = {}
    for name, candidate in others:
        if failure := fault_of(candidate, expected, tolerance):
            failures[name] = failure
        else:
            microseconds[name] = _median_time(candidate, timer)
    return Choice(min(microseconds, key=microseconds.__getitem__), microseconds, failures)


def _median_time(candidate: Candidate, timer: Timer) -> float:
    return round(statistics.median(timer(candidate) for _ in range(_ROUNDS)), 1)


def fault_of(candidate: Candidate, expected: Sequence[Tensor], tolerance: float) -> str | None:
    """Run ``candidate``. Returns what it raised or how its results differ, or else None."""
    try:
        return difference(candidate(), expected, tolerance)
    except Exception as error:  # compilers, drivers and launchers each have their own errors
        return f"{type(error).__name__}: {error}"


@torch.no_grad()
def difference(
    results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float
) -> str | None:
    """How ``results`` differ from ``expected``, or None if they agree.

    Integers must be equal, and other numbers within ``tolerance`` times the largest of their
    tensor. Elements that are expected to be infinite or NaN are not compared.
    """
    for result, wanted in zip(results, expected, strict=True):
        if result.shape != wanted.shape:
            return f"gave shape {list(result.shape)} in place of {list(wanted.shape)}"
        if wanted.numel() == 0:
            continue
        dtype = torch.promote_types(wanted.dtype, torch.float32)
        finite = wanted.isfinite()
        error = float((result.to(dtype) - wanted.to(dtype)).where(finite, 0).abs().max())
        largest = float(wanted.where(finite, 0).abs().max()) if wanted.is_floating_point() else 0
        if not error <= tolerance * largest:
            return f"differs from the reference by {error:.3g}"
    return None


_reported: set[str] = set()


def report_fallback(subject: str, cause: str) -> None:
    """Warn, once for each ``subject``, that it failed on this GPU and that another path is used."""
    if subject not in _reported:
        _reported.add(subject)
        lines = cause.strip().splitlines()
        summary = lines[0] if len(lines) == 1 else f"{lines[0]} ... {lines[-1]}"
        message = f"ivyolo's {subject} failed on this GPU ({summary}), so a slower path is used"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def size_class(count: int) -> int:
    """``count`` rounded down to a power of 4. Jobs in one size class share a choice."""
    return 4 ** ((max(count, 1).bit_length() - 1) // 2)


@functools.cache
def choices(device: torch.device) -> dict[str, Choice]:
    """What has been chosen for this card, in this process and in earlier ones."""
    return _read(cache_file(device))


def cache_file(device: torch.device) -> Path:
    """Where the choices for this card and these versions are kept. It may be deleted."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    return folder / "ivyolo" / f"choices-{_fingerprint(device)}.json"


@functools.cache
def _fingerprint(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    triton = [package.version for package in metadata.distributions(name="triton")]
    versions = [__version__, torch.__version__, torch.backends.cudnn.version(), triton]
    digest = hashlib.sha256(repr([card.name, card.multi_processor_count, versions]).encode())
    for source in sorted(Path(__file__).with_name("_triton").glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _read(path: Path) -> dict[str, Choice]:
    """A file that is missing or damaged only costs the trials again."""
    try:
        return {key: Choice(**entry) for key, entry in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _save(device: torch.device) -> None:
    """Trials with a failure are not kept, since its cause may be mended by the next run."""
    path = cache_file(device)
    merged = _read(path) | choices(device)
    content = {key: choice._asdict() for key, choice in merged.items() if not choice.failures}
    with contextlib.suppress(OSError):  # a read-only home folder is no reason to stop
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)
