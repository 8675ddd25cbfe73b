"""Messages, errors and the progress bar. Names of files and classes are never read as markup."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

CANNOT_RUN = 2
_REDRAW_SECONDS = 0.25


def print_error(message: object) -> None:
    typer.echo(f"Error: {message}", err=True)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("matplotlib", "torchvision"):
            raise
        print_error(f'this needs the train extra ({error}). In the clone: pip install ".[train]"')
        raise typer.Exit(CANNOT_RUN) from error
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        print_error(error)
        if isinstance(error, torch.OutOfMemoryError):
            typer.echo("Lower --batch-size or --image-size.", err=True)
        raise typer.Exit(CANNOT_RUN) from error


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
