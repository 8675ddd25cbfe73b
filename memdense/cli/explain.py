"""`memdense explain`: how each part of a named model runs on this machine."""

import json
from typing import Annotated

import torch
import typer

from ..engine.explanation import explain
from ..measure.machine import find_device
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
    reporting_errors,
)


def explain_command(
    model: ModelOption = "121",
    growth_rate: GrowthRateOption = None,
    size: SizeOption = None,
    batch: Annotated[int, typer.Option("--batch", "--batch-size", min=1, max=MOST)] = 2,
    spatial_dims: SpatialDimsOption = None,
    in_channels: InChannelsOption = 3,
    strides: StridesOption = None,
    precision: PrecisionOption = "float32",
    device: DeviceOption = "auto",
    backend: BackendOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Run one forward pass, and say which parts of the model were fused, and on which back end.

    Exits with 2 if the pass cannot be run.
    """
    with reporting_errors("Try a smaller --batch or --size."):
        network, target = ModelSpec.parse(model, growth_rate), find_device(device)
        shape = InputShape.parse(size, spatial_dims, in_channels, strides, network.usual_size)
        built = network.build(backend=backend, **shape.model_options).to(target)
        shape.require_room_in(built)
        example = torch.randn(batch, in_channels, *shape.sides, device=target)
        with torch.autocast(target.type, getattr(torch, precision), precision != "float32"):
            rows = explain(built, example)
    if as_json:
        report = {"model": network.title, "parts": [row._asdict() for row in rows]}
        print(json.dumps(report, indent=2))
    else:
        print(rows)
