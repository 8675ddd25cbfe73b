"""`memdense compare`: its options, and its report as tables or JSON."""

import json
from dataclasses import asdict
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from .._utils.geometry import per_axis, spelt
from ..engine.ops.backends.select import select_ops
from ..images import find_images, load_image
from ..measure.compare import ALL_NOISE, Comparison, compare
from ..measure.machine import describe_machine, find_device
from ..measure.step import Batch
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

_DISAGREE = 1


def compare_command(
    model: ModelOption = "121",
    growth_rate: GrowthRateOption = None,
    batch: Annotated[
        int | None,
        typer.Option(
            "--batch", "--batch-size", min=1, max=MOST, help="Default: 8, or all images if fewer."
        ),
    ] = None,
    size: SizeOption = None,
    spatial_dims: SpatialDimsOption = None,
    in_channels: InChannelsOption = 3,
    strides: StridesOption = None,
    precision: PrecisionOption = "float32",
    device: DeviceOption = "auto",
    backend: BackendOption = "auto",
    weights: Annotated[Literal["imagenet"] | None, typer.Option(help="Default: random.")] = None,
    images: Annotated[Path | None, typer.Option(help="A folder. Default: random input.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For all that is random.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Train a plain and an efficient DenseNet for a step; compare memory, time and results.

    Exits with 1 if they disagree, and with 2 if the comparison cannot be run.
    """
    advice = "The plain model has to fit too, in float64: lower --batch or --size."
    with reporting_errors(advice) as messages:
        network, target = ModelSpec.parse(model, growth_rate), find_device(device)
        dtype = getattr(torch, precision)
        ops = select_ops(backend, target, dtype)
        torch.manual_seed(seed)
        shape = InputShape.parse(size, spatial_dims, in_channels, strides, network.usual_size)
        pixels = _pixels(images, batch, shape)
        plain = network.build(weights, efficient=False, **shape.model_options).to(target)
        shape.require_room_in(plain)
        efficient = network.build(backend=backend, **shape.model_options).to(target)
        efficient.load_state_dict(plain.state_dict())
        labels = torch.randint(plain.classifier.out_features, (len(pixels),))
        with messages.status(f"Training {network.title} both ways"):
            result = compare(
                plain, efficient, Batch(pixels.to(target), labels.to(target), precision)
            )

    setup = {
        "model": network.title,
        "batch": len(pixels),
        "size": shape.size,
        **shape.model_options,
        "precision": precision,
        "backend": ops.name,
        "weights": weights or "random",
        "images": str(images or "random"),
        **describe_machine(target),
    }
    if as_json:
        # Strict JSON has no NaN or infinity, which a disagreement may hold: they become null.
        report = json.dumps(setup | asdict(result))
        print(json.dumps(json.loads(report, parse_constant=lambda _: None), indent=2))
    else:
        _print_tables(setup, result)
    if not result.agree:
        raise typer.Exit(_DISAGREE)


def _pixels(folder: Path | None, batch: int | None, shape: InputShape) -> torch.Tensor:
    usual_batch = 8
    if folder is None:
        return torch.randn(batch or usual_batch, shape.in_channels, *shape.sides)
    if (shape.spatial_dims, shape.in_channels) != (2, 3):
        raise ValueError("--images gives 2-D images of 3 channels. Leave it out for random input")
    size = shape.sides[0], shape.sides[1]
    loaded = [load_image(path, size) for path in find_images(folder)[: batch or usual_batch]]
    return torch.stack(list(islice(cycle(loaded), batch or len(loaded)))).contiguous()


def _print_tables(setup: dict[str, Any], result: Comparison) -> None:
    console = plain_console()
    is_square = setup["spatial_dims"] == 2 and isinstance(setup["size"], int)
    size = setup["size"] if is_square else spelt(per_axis(setup["size"], setup["spatial_dims"]))
    console.print(
        "{model}, batch {batch}, {size} px, {precision}, {weights} weights, {images} images\n"
        "{device} ({hardware}), {backend} back end".format_map(setup | {"size": size}),
        soft_wrap=True,
    )
    plain, efficient = result.plain, result.efficient
    costs = table("One training step", "Plain", "Efficient", "Ratio")
    costs.add_row(
        "Peak memory",
        f"{plain.peak_bytes / 1e6:,.1f} MB",
        f"{efficient.peak_bytes / 1e6:,.1f} MB",
        f"{efficient.peak_bytes / plain.peak_bytes:.3f}",
    )
    costs.add_row(
        "Time",
        f"{plain.step_seconds * 1e3:,.1f} ms",
        f"{efficient.step_seconds * 1e3:,.1f} ms",
        f"{efficient.step_seconds / plain.step_seconds:.3f}",
    )
    differences = table(
        "Relative\ndifference",
        "Efficient\nvs plain",
        "Efficient's\nrounding",
        "Plain's\nrounding",
        "Both in\nfloat64",
        "Agree",
    )
    for kind, difference in result.differences.items():
        *distances, agree = asdict(difference).values()
        cells = (f"{distance:.1e}" for distance in distances)
        differences.add_row(kind.capitalize(), *cells, "yes" if agree else "NO")
    console.print(costs, differences)
    console.print("Rounding is the distance from the plain model's result in float64.")
    for kind, difference in result.differences.items():
        if difference.plain_rounding >= ALL_NOISE:
            console.print(f"The plain model's {kind} are all rounding, so only float64 tests them.")
    if result.draws > 1:
        console.print(
            f"To tell chance rounding from a fault, the step was run {result.draws} times, with "
            "slight noise on the input. These are the last run's differences."
        )
    if result.agree:
        console.print("The two models agree.", style="green")
    else:
        console.print("The two models DISAGREE by more than rounding explains.", style="red")
