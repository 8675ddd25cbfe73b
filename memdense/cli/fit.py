"""`memdense fit`: its options, and its report as a table or JSON."""

import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
import typer

from .._utils.geometry import per_axis, spelt
from .._utils.torch_private import free_cublas_workspaces
from ..densenet import DenseNet
from ..engine.ops.backends.select import select_ops
from ..fit.axes import RandomInputs
from ..fit.budget import format_bytes
from ..fit.limits import allocator_capped, limits_on
from ..fit.search import largest, largest_batch
from ..fit.trials import FitResult
from ..measure.machine import describe_machine, find_device
from ..measure.step import OptimiserName, metered
from ..models import ModelSpec
from .shapes import InChannelsOption, InputShape, SizeOption, SpatialDimsOption, StridesOption
from .shared import (
    MOST,
    BackendOption,
    DeviceOption,
    GrowthRateOption,
    JsonOption,
    ModelOption,
    PrecisionOption,
    plain_console,
    reporting_errors,
    table,
)

_NOTHING_FITS = 1
# A trial holds the weights five times over or more, whatever the input.
_MAX_WEIGHT_BYTES = 500_000_000


def fit_command(
    budget: Annotated[
        str | None, typer.Option(help="Such as 8GB or 24GiB. Default: the GPU's free memory.")
    ] = None,
    model: ModelOption = "121",
    growth_rate: GrowthRateOption = None,
    size: SizeOption = None,
    batch: Annotated[
        int | None,
        typer.Option(
            "--batch", "--batch-size", min=1, max=MOST, help="Find the largest size at this batch."
        ),
    ] = None,
    spatial_dims: SpatialDimsOption = None,
    in_channels: InChannelsOption = 3,
    strides: StridesOption = None,
    precision: PrecisionOption = "float32",
    optimiser: Annotated[
        OptimiserName, typer.Option("--optimiser", "--optimizer", help="sgd has momentum.")
    ] = "adamw",
    device: DeviceOption = "auto",
    backend: BackendOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Find the largest batch, or the largest input, that trains within a memory budget.

    Exits with 1 if nothing fits, and with 2 if the search cannot be run.
    """
    with reporting_errors("The model's weights alone are too large.") as messages:
        if batch and size is not None:
            raise ValueError("give --size to find the batch, or --batch to find the size, not both")
        network, target = ModelSpec.parse(model, growth_rate), find_device(device)
        if budget is None and target.type != "cuda":
            raise ValueError("no GPU is in use, so give a --budget, such as --budget 8GB")
        ops = select_ops(backend, target, getattr(torch, precision))
        limits = limits_on(target, budget)
        shape = InputShape.parse(size, spatial_dims, in_channels, strides, network.usual_size)
        build = partial(network.build, backend=backend, **shape.model_options)
        _require_small_weights(build)
        fits = {}
        for name in ("plain", "efficient"):
            built = build(efficient=name == "efficient").to(target)
            if not batch:
                shape.require_room_in(built)
            inputs = RandomInputs(built, in_channels)
            if target.type == "cuda":  # Or those of the first search would be free for the second.
                free_cublas_workspaces()
            with (
                messages.status(f"Training the {name} {network.title}"),
                metered(built, target, precision, optimiser, graphs=False) as meter,
                allocator_capped(target, limits.trial_bytes - meter.weights),
            ):
                if batch:
                    fits[name] = largest(meter, inputs.sides(batch), limits)
                else:
                    fits[name] = largest_batch(meter, partial(inputs.batches, shape.size), limits)
            del meter  # With its optimiser's state.

    setup = {
        "model": network.title,
        **shape.model_options,
        "find": "size" if batch else "batch",
        **({"batch": batch} if batch else {"size": shape.size}),
        "precision": precision,
        "optimiser": optimiser,
        "budget_bytes": limits.budget,
        "backend": ops.name,
        **describe_machine(target),
    }
    if as_json:
        print(json.dumps(setup | {name: fit._asdict() for name, fit in fits.items()}, indent=2))
    else:
        _print_table(setup, fits)
    if not any(fit.largest for fit in fits.values()):
        raise typer.Exit(_NOTHING_FITS)


def _require_small_weights(build: Callable[..., DenseNet]) -> None:
    with torch.device("meta"):
        weights = sum(parameter.nbytes for parameter in build(efficient=False).parameters())
    if weights > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"the model's weights take {format_bytes(weights)}, and this command tries models of "
            f"up to {format_bytes(_MAX_WEIGHT_BYTES)}; memdense.max_batch_size has no such limit"
        )


def _print_table(setup: dict[str, Any], fits: dict[str, FitResult]) -> None:
    def sides(size: int | tuple[int, ...]) -> str:
        return spelt(per_axis(size, setup["spatial_dims"]))

    def answer(fit: FitResult) -> str:
        if not fit.largest:
            return "none"
        return sides(fit.largest) if setup["find"] == "size" else f"{fit.largest:,}"

    def peak(fit: FitResult) -> str:
        if fit.peak_bytes is None:
            return "out of memory"
        return (
            format_bytes(fit.peak_bytes)
            if fit.measured
            else f"up to {format_bytes(fit.peak_bytes)}"
        )

    given = f"batch {setup['batch']}" if "batch" in setup else f"size {sides(setup['size'])}"
    budget = format_bytes(setup["budget_bytes"])
    console = plain_console()
    console.print(
        "{model}, {given}, {in_channels}-channel input, {precision}, {optimiser}\n"
        "{device} ({hardware}), {backend} back end".format(given=given, **setup),
        soft_wrap=True,
    )
    results = table(f"Training in {budget}", *map(str.capitalize, fits))
    results.add_row(f"Largest {setup['find']}", *map(answer, fits.values()))
    results.add_row("Peak memory", *map(peak, fits.values()))
    console.print(results)
    for name, fit in fits.items():
        if not fit.largest:
            console.print(
                f"Nothing fits the {name} model in {budget}. Its peak is that of the smallest "
                f"{setup['find']} that trains."
            )
    if not all(fit.measured for fit in fits.values()):
        console.print('"Up to" is an upper bound, worked out from real steps on smaller inputs.')
    if setup["device"] == "cpu":
        console.print(
            "These are a CPU's figures, not a GPU's. A GPU runs other kernels, with workspaces of "
            "their own, and loses memory to its allocator. Run this there before you rely on it."
        )
