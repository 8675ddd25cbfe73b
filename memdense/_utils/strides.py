"""The strides with which a DenseNet shrinks each axis of its input."""

from collections.abc import Sequence
from math import prod
from operator import lt
from typing import NamedTuple, TypeAlias

from torch import nn

from .arguments import positive_int
from .dimensions import AvgPool, Conv, MaxPool
from .geometry import per_axis

# One number for all axes, or one for each.
Stride: TypeAlias = int | Sequence[int]
# One stride for all steps, or one for each.
Strides: TypeAlias = Stride | Sequence[Stride]

STEM_STEPS = 2  # The ImageNet stem's convolution, and its pooling.


def checked_stride(name: str, stride: object, axes: int) -> tuple[int, ...]:
    """A 1 or a 2 for each axis. The engine fuses no other pooling."""
    sides = stride if isinstance(stride, list | tuple) else [stride] * axes
    checked = tuple(positive_int(name, side) for side in sides)
    if len(checked) != axes or max(checked) > 2:
        raise ValueError(
            f"{name} must be 1 or 2, or hold one of those for each of the {axes} axes, "
            f"not {stride!r}"
        )
    return checked


def checked_strides(strides: object, axes: int, stem: int, blocks: int) -> list[tuple[int, ...]]:
    """One for each of the `stem` steps of the stem, and then one for each transition."""
    steps = stem + blocks - 1
    nested = isinstance(strides, list | tuple) and any(isinstance(s, list | tuple) for s in strides)
    if not isinstance(strides, list | tuple) or (len(strides) == axes and not nested):
        return [checked_stride("strides", strides, axes)] * steps
    if len(strides) != steps:
        parts = "the stem's convolution, its pooling and " if stem else ""
        raise ValueError(
            f"strides must hold a number for each of the {axes} axes, or {steps} strides, for "
            f"{parts}each transition, not {strides!r}"
        )
    return [checked_stride(f"strides[{at}]", stride, axes) for at, stride in enumerate(strides)]


def int_if_uniform(sides: tuple[int, ...]) -> int | tuple[int, ...]:
    return sides[0] if len(set(sides)) == 1 else sides


class Downsampling(NamedTuple):
    """The stem pads, and so rounds a side up. A transition rounds it down."""

    strides: list[tuple[int, ...]]  # For each step, then each axis.
    stem: int  # How many of the steps are the stem's.
    axes: int

    def factors(self, steps: int | None = None) -> list[int]:
        """By how much the first `steps` shrink each axis."""
        return [prod(step[axis] for step in self.strides[:steps]) for axis in range(self.axes)]

    def smallest_size(self, left: int = 1) -> list[int]:
        """For each axis, the shortest side of which `left` positions remain."""
        return [
            whole * left - early + 1
            for whole, early in zip(self.factors(), self.factors(self.stem), strict=True)
        ]

    def strides_for(self, size: Sequence[int]) -> list[tuple[int, ...]]:
        """These strides, with a 1 wherever an axis of `size` would otherwise pool to nothing."""
        fitted = self
        for axis, side in enumerate(size):
            fitted = fitted._leaving(1, axis, side)
        if fitted != self and all(map(lt, size, fitted.smallest_size(2))):
            # To train on a batch of one, BatchNorm needs two positions.
            fitted = fitted._leaving(2, list(size).index(max(size)), max(size))
        return fitted.strides

    def _leaving(self, left: int, axis: int, side: int) -> "Downsampling":
        """The earliest steps give way: thick slices are pooled once the pixels are as large."""
        fitted = self._replace(strides=list(self.strides))
        for step, stride in enumerate(self.strides):
            if side < fitted.smallest_size(left)[axis]:
                fitted.strides[step] = (*stride[:axis], 1, *stride[axis + 1 :])
        return fitted


def downsampling_of(features: nn.Module) -> Downsampling | None:
    """That of a memdense model's `features`. None if they have been sliced or rebuilt."""
    parts = dict(features.named_children())
    stem = [parts.get("conv0"), parts["pool0"]] if "pool0" in parts else []
    pools = [getattr(part, "pool", None) for name, part in parts.items() if "transition" in name]
    steps = [step for step in stem + pools if isinstance(step, Conv | MaxPool | AvgPool)]
    conv = parts.get("conv0")
    if not isinstance(conv, Conv) or "norm5" not in parts or len(steps) < len(stem + pools):
        return None
    axes = len(conv.kernel_size)
    return Downsampling([per_axis(step.stride, axes) for step in steps], len(stem), axes)
