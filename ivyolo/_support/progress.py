"""Progress bars, on a terminal's standard error only."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


@contextlib.contextmanager
def progress_bar(title: str, total: int | None, show: bool = True) -> Iterator[Callable[[], None]]:
    """Yield a function that counts one more done."""
    if not (show and sys.stderr.isatty()):
        yield lambda: None
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)
