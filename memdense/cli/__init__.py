"""The `memdense` command."""

import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from .._utils.version import __version__
from ..measure.meters import silence_profiler
from .compare import compare_command
from .evaluate import evaluate_command
from .explain import explain_command
from .fit import fit_command
from .predict import predict_command
from .train import train_command

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("compare")(compare_command)
app.command("train")(train_command)
app.command("evaluate")(evaluate_command)
app.command("predict")(predict_command)
app.command("fit")(fit_command)
app.command("explain")(explain_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"memdense {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Train DenseNets in a fraction of the memory, with the same results."""
    silence_profiler()
    if isinstance(sys.stdout, TextIOWrapper):  # A file's name need not be valid text.
        sys.stdout.reconfigure(errors="backslashreplace")
