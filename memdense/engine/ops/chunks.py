"""Cutting an activation into chunks, so that no temporary is as large as a block's buffer."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from torch import Tensor

# On a CPU a chunk should stay in cache. On an accelerator it should be worth a launch.
_CPU_ELEMENTS = 2**21
_ACCELERATOR_BYTES = 2**24
_FEWEST_GROUPS = 8
_cpu_divisor = ContextVar("cpu_divisor", default=1)


class Chunk(NamedTuple):
    """Whole images, or a horizontal band of one: either way, adjacent rows of the matrix view."""

    source: tuple[slice, slice]
    target: tuple[slice, slice]


_WHOLE = [Chunk((slice(None), slice(None)), (slice(None), slice(None)))]


@contextmanager
def small_tiles() -> Iterator[None]:
    """For a forward pass that is itself the peak, with no backward pass to hide its temporaries."""
    token = _cpu_divisor.set(4)
    try:
        yield
    finally:
        _cpu_divisor.reset(token)


def tile_elements(x: Tensor) -> int:
    """The size of the tiles that an elementwise op with temporaries works in."""
    if x.is_cpu:
        return _CPU_ELEMENTS // _cpu_divisor.get()
    return _ACCELERATOR_BYTES // x.element_size()


def chunk_elements(x: Tensor) -> int:
    if x.is_cpu:
        return tile_elements(x)
    # Two quarters of the buffer fit in the room that a layer's 3x3 needs anyway.
    buffer_elements = x.shape[0] * x.stride(0)
    return max(tile_elements(x), buffer_elements // 4)


def even_cuts(total: int, most: int) -> list[slice]:
    """Cover `range(total)` with few slices, near equal, none longer than `max(most, 1)`."""
    step = ceil(total / ceil(total / max(most, 1)))
    return [slice(*ends) for ends in pairwise([*range(0, total, step), total])]


def bottleneck_groups(images: int, elements: int) -> list[slice]:
    """The images to take at a time, on a CPU, so as not to hold a bottleneck of `elements` whole.

    Empty if a group's temporaries would take most of what that saves.
    """
    if images < _FEWEST_GROUPS or elements < 2 * _CPU_ELEMENTS:
        return []
    return even_cuts(images, min(images // _FEWEST_GROUPS, _CPU_ELEMENTS // 2 * images // elements))


def cut_chunks(x: Tensor, conv_weight: Tensor, pool: int, elements: int) -> list[Chunk]:
    """Chunks of about `elements` that can be pooled by `pool` and convolved one at a time."""
    images, H, *rest, channels = x.shape
    height_that_fits = elements // (prod(rest) * max(channels, conv_weight.shape[0]))
    everything = slice(None)
    if height_that_fits >= images * H:
        return _WHOLE
    # A conv weight taller than 1 would need the edges of the neighbouring bands.
    if height_that_fits >= H or conv_weight.shape[2] > 1:
        groups = even_cuts(images, height_that_fits // H)
        return [Chunk((group, everything), (group, everything)) for group in groups]

    targets = even_cuts(H // pool, height_that_fits // pool)
    # The last chunk also takes the row that pooling drops from an odd height.
    sources = [slice(*ends) for ends in pairwise([*(cut.start * pool for cut in targets), H])]
    return [
        Chunk((image, source), (image, target))
        for image in even_cuts(images, 1)
        for source, target in zip(sources, targets, strict=True)
    ]
