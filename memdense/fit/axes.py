"""What a search varies: the batch, or the input's size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, takewhile
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.geometry import per_axis
from .._utils.strides import Downsampling, downsampling_of
from .._utils.torch_private import suggest_memory_format
from ..densenet import DenseNet
from ..features import check_input

UNBOUNDED = 2**48


class Candidate(NamedTuple):
    """An input to try."""

    value: int  # The batch or the side. 0 for a probe that is smaller than any on the axis.
    batch: int
    work: int  # Batch times positions. From a probe upwards, no activation grows faster.
    make: Callable[[], Tensor]


class SearchAxis(NamedTuple):
    first: int  # The smallest value.
    at: Callable[[int], Candidate]
    probes: list[Candidate]  # Inputs whose peak may be scaled up by the work, smallest first.
    multiple: int = 1  # So may the peak of any value that is a multiple of this.


def repeats_of(example: Tensor, first: int) -> SearchAxis:
    """Batches of `example`'s samples, for a model of which nothing is known."""

    def make(batch: int) -> Tensor:
        samples = example.detach()[torch.arange(batch, device=example.device) % len(example)]
        laid_out = samples.contiguous(memory_format=suggest_memory_format(example))
        return laid_out.requires_grad_(example.requires_grad)

    def at(batch: int) -> Candidate:
        return Candidate(batch, batch, batch, partial(make, batch))

    return SearchAxis(first, at, [at(batch) for batch in _geometric(first)])


@dataclass(frozen=True)
class RandomInputs:
    """Random inputs for one of memdense's own models.

    The smallest input on an axis may be too large to run, so the probes start below it.
    """

    model: DenseNet
    channels: int

    def batches(self, size: int | Sequence[int], first: int) -> SearchAxis:
        sides, strides = per_axis(size, self.model.spatial_dims), self._downsampling.factors()
        self._check(first, sides)
        # Each side of a probe is the input's own or a multiple of its stride, and so is not rounded
        # down by more than the input's is.
        smaller = (tuple(map(min, sides, [n * each for each in strides])) for n in _geometric(2))
        probes = [self._candidate(0, 1, probe) for probe in takewhile(sides.__ne__, smaller)]

        def at(batch: int) -> Candidate:
            return self._candidate(batch, batch, sides)

        return SearchAxis(first, at, probes + [at(batch) for batch in _geometric(first)])

    def sides(self, batch: int) -> SearchAxis:
        """Inputs whose sides are all equal."""
        first = next(side for side in count(1) if self._trains(batch, side))
        stride = max(self._downsampling.factors())
        below = takewhile(lambda n: n < batch, _geometric(2))
        probes = [self._candidate(0, n, stride) for n in below]

        def at(side: int) -> Candidate:
            return self._candidate(side, batch, side)

        # Pooling rounds other sides down, so their peak is too low for their work.
        sides = (n * stride for n in _geometric(1))
        return SearchAxis(first, at, probes + [at(side) for side in sides if side >= first], stride)

    @cached_property
    def _downsampling(self) -> Downsampling:
        found = downsampling_of(self.model.features)
        assert found is not None
        return found

    def _candidate(self, value: int, batch: int, size: int | Sequence[int]) -> Candidate:
        shape, in_stem = (
            self._shape(batch, size),
            self._downsampling.factors(self._downsampling.stem),
        )
        # The stem rounds sides up.
        padded = (side + -side % stride for side, stride in zip(shape[2:], in_stem, strict=True))
        make = partial(torch.randn, shape, device=self._weight.device)
        return Candidate(value, batch, batch * prod(padded), make)

    def _shape(self, batch: int, size: int | Sequence[int]) -> tuple[int, ...]:
        return batch, self.channels, *per_axis(size, self.model.spatial_dims)

    @property
    def _weight(self) -> Tensor:
        return self.model.classifier.weight

    def _check(self, batch: int, size: int | Sequence[int]) -> None:
        placeholder = self._weight.new_empty(()).expand(self._shape(batch, size))
        check_input(self.model.features, placeholder)  # type: ignore[arg-type]

    def _trains(self, batch: int, side: int) -> bool:
        try:
            self._check(batch, side)
        except ValueError:
            return False
        return True


def _geometric(number: int) -> Iterator[int]:
    while number < UNBOUNDED:
        yield number
        number += 1 + number // 10
