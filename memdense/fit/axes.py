"""What a search varies: the batch, or the input's size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ..densenet import DenseNet
from ..features import check_input
from ..layers import Transition

MOST = 2**48


class Point(NamedTuple):
    """An input to try."""

    value: int  # The batch or the side. 0 marks a rung below the smallest that was asked about.
    batch: int
    work: int  # No activation grows faster than this, from a rung upwards.
    make: Callable[[], Tensor]


class Axis(NamedTuple):
    first: int
    at: Callable[[int], Point]
    rungs: list[Point]  # The points from which a peak can be scaled up, smallest first.


def repeats_of(example: Tensor, first: int) -> Axis:
    """Batches of `example`'s samples, for a model of which nothing is known."""

    def make(batch: int) -> Tensor:
        samples = example.detach()[torch.arange(batch, device=example.device) % len(example)]
        laid_out = samples.contiguous(memory_format=suggest_memory_format(example))
        return laid_out.requires_grad_(example.requires_grad)

    def at(batch: int) -> Point:
        return Point(batch, batch, batch, partial(make, batch))

    return Axis(first, at, [at(batch) for batch in _rising(first)])


@dataclass(frozen=True)
class Inputs:
    """Random inputs with equal sides for one of memdense's own models.

    Even the smallest input that was asked about may be too large to run, so rungs start below it.
    """

    model: DenseNet
    channels: int

    def batches(self, side: int, first: int) -> Axis:
        self._check(first, side)
        below = takewhile(lambda n: n * self._stride < side, _rising(2))
        rungs = [self._point(0, 1, n * self._stride) for n in below]

        def at(batch: int) -> Point:
            return self._point(batch, batch, side)

        return Axis(first, at, rungs + [at(batch) for batch in _rising(first)])

    def sides(self, batch: int) -> Axis:
        first = next(side for side in count(1) if self._trains(batch, side))
        below = takewhile(lambda n: n < batch, _rising(2))
        rungs = [self._point(0, n, self._stride) for n in below]

        def at(side: int) -> Point:
            return self._point(side, batch, side)

        # Of these sides, no pooling drops a line.
        sides = (n * self._stride for n in _rising(1))
        return Axis(first, at, rungs + [at(side) for side in sides if side >= first])

    @property
    def _stem_stride(self) -> int:
        """The ImageNet stem halves a side twice, rounding up. Transitions round down."""
        return 4 if hasattr(self.model.features, "pool0") else 1

    @property
    def _stride(self) -> int:
        transitions = sum(isinstance(child, Transition) for child in self.model.features)
        return self._stem_stride << transitions

    def _point(self, value: int, batch: int, side: int) -> Point:
        padded = side + -side % self._stem_stride
        make = partial(torch.randn, self._shape(batch, side), device=self._weight.device)
        return Point(value, batch, batch * padded**self.model.spatial_dims, make)

    def _shape(self, batch: int, side: int) -> tuple[int, ...]:
        return batch, self.channels, *[side] * self.model.spatial_dims

    @property
    def _weight(self) -> Tensor:
        return self.model.classifier.weight

    def _check(self, batch: int, side: int) -> None:
        hollow = self._weight.new_empty(()).expand(self._shape(batch, side))
        check_input(self.model.features, hollow)  # type: ignore[arg-type]

    def _trains(self, batch: int, side: int) -> bool:
        try:
            self._check(batch, side)
        except ValueError:
            return False
        return True


def _rising(number: int) -> Iterator[int]:
    while number < MOST:
        yield number
        number += 1 + number // 10
