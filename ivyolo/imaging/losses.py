"""Reporting input that was lost, or that was not read quite as it came."""

import functools
import logging
import threading
from collections import Counter

log = logging.getLogger(__name__)
_LOGGED_OF_A_KIND = 20


@functools.cache
def warn_once(message: str) -> None:
    """For what would otherwise be said of every frame."""
    log.warning("%s", message)


class Losses:
    """Counts what a source loses, by kind, and logs the first few of each kind.

    A kind is a plural that reads well after its count, such as "unreadable images".
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._events: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, kind: str, detail: str | None = None, count: int = 1) -> None:
        """Record ``count`` losses. ``detail`` is a line that names the file and the cause."""
        with self._lock:
            self.counts[kind] += count
            self._events[kind] += detail is not None
            events = self._events[kind]
        if detail is not None and events <= _LOGGED_OF_A_KIND:
            last = events == _LOGGED_OF_A_KIND
            log.warning("%s%s", detail, f" (further {kind} are only counted)" if last else "")

    def __bool__(self) -> bool:
        return bool(self.counts)

    def __str__(self) -> str:
        return ", ".join(f"{kind}: {count}" for kind, count in self.counts.items())
