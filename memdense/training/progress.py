"""The progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

_REDRAW_SECONDS = 0.25


@contextmanager
def progress_bar(
    title: str, total: int, visible: bool, status: Callable[[], str] = str
) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each item. `status` is seldom asked, as it may be slow."""
    console = Console(stderr=True)
    if not (visible and console.is_terminal):
        yield lambda: None
        return
    columns = (
        TextColumn(title, markup=False),
        BarColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # No thread redraws it: data workers are forked while it shows.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task, done, due = bar.add_task("", total=total), 0, 0.0

    def advance() -> None:
        nonlocal done, due
        done += 1
        if time.monotonic() >= due:
            bar.update(task, completed=done, description=status(), refresh=True)
            due = time.monotonic() + _REDRAW_SECONDS

    with bar:
        yield advance
