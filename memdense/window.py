"""The geometry of a convolution or a pooling, for the input check and the engine alike."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn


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


def both_axes(setting: int | Sequence[int]) -> tuple[int, ...]:
    # Pooling also takes a tuple of one.
    return (tuple(setting) * 2)[:2] if isinstance(setting, (tuple, list)) else (setting, setting)


def window_of(module: nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d, size: int | Sequence[int]) -> Window:
    assert not isinstance(module.padding, str)
    settings = (size, module.stride or size, module.padding, getattr(module, "dilation", 1))
    return Window(*[both_axes(setting) for setting in settings])
