"""Work that runs ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ivyolo._support.resources import cores_per_process

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_WORKERS = 16


def prefetch(
    work: Callable[[Item], Result], items: Iterable[Item], depth: int, workers: int | None = None
) -> Generator[Result, None, None]:
    """``map`` on threads, in order, and never more than ``depth`` items ahead.

    By default there is a thread for each of this process's cores.
    """
    pool = ThreadPoolExecutor(workers or min(cores_per_process(), MOST_WORKERS))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
