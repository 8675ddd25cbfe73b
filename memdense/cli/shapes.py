"""The options that give an input's shape, and the strides that suit it."""

import re
from typing import Annotated, Any, NamedTuple

import typer

from .._utils.geometry import per_axis, spelt
from .._utils.strides import Strides, downsampling_of, int_if_uniform
from ..densenet import DenseNet
from .shared import MOST

SizeOption = Annotated[
    str | None,
    typer.Option(
        "--size", "--image-size", metavar="N|HxW|HxWxD", help="Default: 224; 32 for bc and basic."
    ),
]
SpatialDimsOption = Annotated[
    int | None, typer.Option(min=1, max=3, help="3 for volumes. Default: 2, or as --size says.")
]
InChannelsOption = Annotated[int, typer.Option(min=1, max=1024, help="1 for grey.")]
StridesOption = Annotated[
    str | None,
    typer.Option(
        help="For the stem and the transitions: one for all, such as 2x2x1, or one for each, "
        "such as 2x2x1,2x2x1,2,2,2. Default: 2."
    ),
]

_SIDES = re.compile(r"\d{1,9}(x\d{1,9})*")


def _sides(text: str) -> tuple[int, ...]:
    """Empty if the text is not like 3x4."""
    text = text.strip().lower()
    return tuple(map(int, text.split("x"))) if _SIDES.fullmatch(text) else ()


def parse_size(option: str, text: str, most_axes: int) -> tuple[int, ...]:
    sides = _sides(text)
    if not (1 <= len(sides) <= most_axes and 1 <= min(sides) <= max(sides) <= MOST):
        volumes = ", or HEIGHTxWIDTHxDEPTH" if most_axes > 2 else ""
        raise ValueError(
            f"{option} must be a side or HEIGHTxWIDTH, such as 224 or 320x256{volumes}, with sides "
            f"from 1 to {MOST}, not {text!r}"
        )
    return sides


def _parse_strides(text: str, axes: int) -> Strides:
    steps = [_sides(step) for step in text.split(",")]
    if not all(len(step) in (1, axes) and set(step) <= {1, 2} for step in steps):
        example = spelt([2] * (axes - 1) + [1])
        raise ValueError(
            f"--strides must be 1 or 2 for each of the {axes} axes, such as {example}, or several "
            f"of those with commas between them, not {text!r}"
        )
    if len(steps) == 1:
        return int_if_uniform(steps[0])
    # Numbers stay numbers, so that 2,2,1 means what the model's `strides=(2, 2, 1)` does.
    return [step[0] if len(step) == 1 else step for step in steps]


class InputShape(NamedTuple):
    size: int | tuple[int, ...]  # A number if all sides are equal.
    spatial_dims: int
    in_channels: int
    strides: Strides

    @classmethod
    def parse(
        cls, size: str | None, dims: int | None, channels: int, strides: str | None, usual_side: int
    ) -> "InputShape":
        sides = (usual_side,) if size is None else parse_size("--size", size, most_axes=3)
        dims = dims or max(len(sides), 2)
        if len(sides) not in (1, dims):
            raise ValueError(f"--size {size} has {len(sides)} axes, and --spatial-dims is {dims}")
        steps = 2 if strides is None else _parse_strides(strides, dims)
        return cls(int_if_uniform(sides), dims, channels, steps)

    @property
    def sides(self) -> tuple[int, ...]:
        return per_axis(self.size, self.spatial_dims)

    @property
    def model_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("spatial_dims", "in_channels", "strides")}

    def require_room_in(self, model: DenseNet) -> None:
        """The model would refuse this size too, but would not spell the remedy as an option."""
        downsampling = downsampling_of(model.features)
        assert downsampling is not None
        if (working := downsampling.strides_for(self.sides)) != downsampling.strides:
            raise ValueError(
                f"--size {spelt(self.sides)} is too small for the model's pooling, which needs "
                f"{spelt(downsampling.smallest_size())} or more. For this size, give "
                f"--strides {','.join(map(spelt, working))}"
            )
