"""Per-channel mean and variance, in one pass and without atomics, so results repeat exactly."""

import triton
import triton.language as tl
from torch import Tensor

from .access import load_parts, load_tile, store_part, tile_indices
from .launch import launch, matrices
from .tiles import MERGE_TILE, tile_for


@triton.jit
def _merge_groups(
    count: tl.tensor, mean: tl.tensor, squares: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Chan's formula along axis 0. `squares` are sums of squared distances from `mean`."""
    share = count / tl.sum(count, 0)[None, :]
    rough = tl.sum(share * mean, 0)
    # A second round wins back the digits that summing large means loses.
    merged = rough + tl.sum(share * (mean - rough[None, :]), 0)
    distance = mean - merged[None, :]
    return merged, tl.sum(squares + count * distance * distance, 0)


@triton.jit(do_not_specialize=["rows", "span"])
def partial_moments_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    span: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = partials.dtype.element_ty
    channel = tile_indices(1, TILE_CHANNELS)
    start = tl.program_id(0).to(tl.int64) * span
    stop = tl.minimum(start + span, rows)

    # Every element of the tile runs Welford's recurrence over its own rows. Only the last tile is
    # ragged, so one scalar counts for them all; a vector would cost two barriers per tile.
    length = stop - start
    seen = tl.zeros((), dtype)
    mean = tl.zeros((TILE_ROWS, TILE_CHANNELS), dtype)
    squares = tl.zeros((TILE_ROWS, TILE_CHANNELS), dtype)
    # Not `range`: Triton 3.6's interpreter cannot take run-time bounds under NumPy 2.4.
    while start < stop:
        row = start + tl.arange(0, TILE_ROWS)
        inside = (row < stop)[:, None] & (channel < channels)[None, :]
        distance = tl.where(inside, load_tile(x, x_stride, row, channel, inside, dtype) - mean, 0.0)
        seen += 1.0
        step = distance * (1.0 / seen)
        mean += step
        squares += distance * (distance - step)
        start += TILE_ROWS

    count = (length + (TILE_ROWS - 1) - tl.arange(0, TILE_ROWS)[:, None]) // TILE_ROWS
    part_mean, part_squares = _merge_groups(count.to(dtype), mean, squares)
    store_part(partials, channel, channels, part_mean, part_squares)


@triton.jit(do_not_specialize=["mean", "var", "rows", "channels", "span"])
def merge_moments_kernel(
    partials: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    span: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    channel = tile_indices(0, TILE_CHANNELS)
    count, means, squares = load_parts(partials, rows, span, channel, channels, TILE_ROWS)
    merged_mean, merged_squares = _merge_groups(count, means, squares)
    tl.store(mean + channel, merged_mean, mask=channel < channels)
    tl.store(var + channel, merged_squares / rows.to(means.dtype), mask=channel < channels)


def measure_moments(x: Tensor, mean: Tensor, var: Tensor) -> None:
    """Fill `mean` and `var` with each channel's mean and biased variance."""
    tile = tile_for(x)
    parts, span = tile.parts(x)
    reduction = {"partials": mean.new_empty(parts, 2, x.shape[1]), "span": span}
    launch(partial_moments_kernel, (parts, tile.columns(x)), tile, x, **matrices(x=x), **reduction)
    merge_grid = (MERGE_TILE.columns(x),)
    launch(merge_moments_kernel, merge_grid, MERGE_TILE, x, mean=mean, var=var, **reduction)
