"""How many threads a plan should use beside other work.

The threads wait for one another after every layer. One that loses its core holds up all the rest,
so fewer threads are then faster.
"""

import contextlib
import time
from collections.abc import Iterator

import torch

_PATIENCE = 3  # interrupted runs in a row before threads are given up
_RETRY_SECONDS = 0.5


class ThreadBudget:
    """torch's thread count, less the threads that were lately kept from their cores.

    Runs that overlap divide it among them.
    """

    def __init__(self) -> None:
        self._reduced = 1
        self._reduced_until = 0.0
        self._interrupted_runs = 0
        self._running: list[None] = []  # a list, since its append and pop need no lock

    @contextlib.contextmanager
    def take(self) -> Iterator[int]:
        """The threads for one run."""
        self._running.append(None)
        try:
            yield self.available()
        finally:
            self._running.pop()

    def available(self) -> int:
        threads = max(1, torch.get_num_threads() // max(1, len(self._running)))
        return min(threads, self._reduced) if time.monotonic() < self._reduced_until else threads

    def report(self, threads: int, interrupted: int) -> None:
        """Note a run on ``threads``, of which ``interrupted`` lost their cores for a time."""
        if threads == 1:
            return
        self._interrupted_runs = self._interrupted_runs + 1 if interrupted else 0
        if self._interrupted_runs >= _PATIENCE:
            self._reduced = max(1, threads - interrupted)
            self._reduced_until = time.monotonic() + _RETRY_SECONDS
