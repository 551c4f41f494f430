"""Shows how far a run is, on standard error."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from envfleet.play.summary import counts

LOG_EVERY = 10.0


@contextmanager
def progress(total: int, already: int) -> Iterator[Callable[[str], None]]:
    """A display of progress, as a function to call with each status. A terminal gets a bar, and a log a few lines."""
    console = Console(stderr=True, highlight=False)
    statuses = Counter(ok=already)
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True)
    row = bar.add_task(counts(statuses), total=total, completed=already)
    logged = time.monotonic()

    def advance(status: str) -> None:
        nonlocal logged
        statuses[status] += 1
        bar.update(row, advance=1, description=counts(statuses))
        if not console.is_terminal and time.monotonic() - logged >= LOG_EVERY:
            logged = time.monotonic()
            console.print(f"{statuses.total():,}/{total:,}: {counts(statuses)}")

    if console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance
