"""The options, messages and tables that commands have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from ..engine.ops.backends.select import Backend
from ..measure.errors import is_out_of_memory
from ..measure.step import Precision

CANNOT_RUN = 2
MOST = 65_536
_EXTRAS = {
    **dict.fromkeys(("matplotlib", "pandas", "sklearn", "torchvision"), "train"),
    "pydicom": "dicom",
}

MODEL_NAMES = "121, 161, 169, 201, 264, bc-DEPTH or basic-DEPTH."
ModelOption = Annotated[str, typer.Option(help=MODEL_NAMES)]
GrowthRateOption = Annotated[
    int | None, typer.Option(min=1, max=MOST, help="Default: the model's own; 12 for bc and basic.")
]
PrecisionOption = Annotated[Precision, typer.Option(help="16 bits mean autocast.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
BackendOption = Annotated[Backend, typer.Option(help="auto is triton on CUDA.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def plain_console(*, stderr: bool = False) -> Console:
    """Prints text as it is, since a path may look like markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=stderr)


def print_error(message: object) -> None:
    typer.echo(f"Error: {message}", err=True)


@contextmanager
def reporting_errors(out_of_memory_advice: str) -> Iterator[Console]:
    """A console for messages. An error that a user can cause ends the command with one line."""
    try:
        yield plain_console(stderr=True)
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        print_error(
            f'this needs the {extra} extra ({error}). In the clone: pip install ".[{extra}]"'
        )
        raise typer.Exit(CANNOT_RUN) from error
    except (ValueError, OSError, RuntimeError, OverflowError, MemoryError) as error:
        print_error(error)
        if is_out_of_memory(error):
            typer.echo(out_of_memory_advice, err=True)
        raise typer.Exit(CANNOT_RUN) from error


def table(label: str, *columns: str) -> Table:
    made = Table(label, box=box.SIMPLE_HEAD)
    for column in columns:
        made.add_column(column, justify="right")
    return made
