"""The geometry of a convolution or a pooling, for the input check and the engine alike."""

from collections.abc import Sequence
from typing import NamedTuple

from .dimensions import AvgPool, Conv, MaxPool


class Window(NamedTuple):
    """How a convolution or a pooling steps over its input, per axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def output_size(self, sides: Sequence[int]) -> list[int]:
        return [
            (side + 2 * padding - dilation * (size - 1) - 1) // stride + 1
            for side, size, stride, padding, dilation in zip(sides, *self, strict=True)
        ]


def per_axis(setting: int | Sequence[int], axes: int) -> tuple[int, ...]:
    # Pooling also takes a tuple of one.
    values = tuple(setting) if isinstance(setting, (tuple, list)) else (setting,)
    return (values * axes)[:axes]


def spelt(sides: Sequence[int]) -> str:
    return "x".join(map(str, sides))


def window_of(module: Conv | MaxPool | AvgPool, size: int | Sequence[int], axes: int) -> Window:
    assert not isinstance(module.padding, str)
    settings = (size, module.stride or size, module.padding, getattr(module, "dilation", 1))
    return Window(*[per_axis(setting, axes) for setting in settings])
