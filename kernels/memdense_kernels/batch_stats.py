"""BatchNorm's batch stats, in one pass and without atomics, so results repeat exactly."""

import triton
import triton.language as tl
from torch import Tensor

from .access import (
    aligned,
    load_partials,
    load_tile,
    load_vector,
    split_rows,
    store_partials,
    store_tile,
    store_vector,
    tile_indices,
    within,
)
from .launch import Kernel, Launch, as_matrix, per_layout, strides
from .operands import NormLike
from .tiles import MERGE_TILE, VECTOR_TILE, Splits, ceil_div, tile_for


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


@triton.jit
def _merge_pair(
    seen: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    count: tl.tensor,
    new_mean: tl.tensor,
    new_squares: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Chan's formula for the stats of `seen` rows and of `count` more."""
    step, share = new_mean - mean, count / (seen + count)
    return mean + step * share, squares + new_squares + step * step * (seen * share)


@triton.jit
def add_stats(
    mean: tl.tensor, squares: tl.tensor, seen: tl.tensor, tile: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Add the first `count` rows of `tile`, `[channels, rows]`, to the stats of `seen` rows."""
    valid = (tl.arange(0, tile.shape[1]) < count)[None, :]
    seen, count = tl.cast(seen, tile.dtype), tl.cast(count, tile.dtype)
    tile_mean = tl.sum(tl.where(valid, tile, 0.0), 1) / count
    distance = tl.where(valid, tile - tile_mean[:, None], 0.0)
    mean, squares = _merge_pair(
        seen, mean, squares, count, tile_mean, tl.sum(distance * distance, 1)
    )
    return mean, squares


@Kernel
def partial_stats_kernel(
    x: tl.tensor,
    x_stride: int,
    copy: tl.tensor,
    copy_stride: int,
    partials: tl.tensor,
    rows: int,
    channels: int,
    rows_per_split: int,
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = partials.dtype.element_ty
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    first, stop = split_rows(tl.program_id(0), rows_per_split, rows)

    # Every element of the tile runs Welford's recurrence over its own rows. Only the last tile is
    # ragged, so one scalar counts for them all; a vector would cost two barriers per tile.
    seen = tl.zeros((), dtype)
    mean = tl.zeros((TILE_ROWS, TILE_CHANNELS), dtype)
    squares = tl.zeros((TILE_ROWS, TILE_CHANNELS), dtype)
    for start in range(first, stop, TILE_ROWS):
        row = start + tl.arange(0, TILE_ROWS)
        inside = within(row, stop, channel, channels)
        tile = load_tile(x, x_stride, row, channel, inside, ALIGN)
        if copy is not None:
            store_tile(copy, copy_stride, row, channel, inside, tile, ALIGN)
        distance = tl.where(inside, tile.to(dtype) - mean, 0.0)
        seen += 1.0
        step = distance * (1.0 / seen)
        mean += step
        squares += distance * (distance - step)

    count = (stop - first + (TILE_ROWS - 1) - tl.arange(0, TILE_ROWS)[:, None]) // TILE_ROWS
    split_mean, split_squares = _merge_groups(count.to(dtype), mean, squares)
    store_partials(partials, tl.program_id(0), channel, channels, split_mean, split_squares)


@triton.jit
def _merge_splits(
    partials: tl.tensor,
    rows: tl.tensor,
    rows_per_split: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    SPLITS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The mean and the squares of all rows. `ROUNDS` says that there are over `SPLITS` splits."""
    seen, mean, squares = load_partials(
        partials, 0, rows, rows_per_split, channel, channels, SPLITS
    )
    if ROUNDS:
        for first in range(SPLITS, (rows - 1) // rows_per_split + 1, SPLITS):
            count, new_mean, new_squares = load_partials(
                partials, first, rows, rows_per_split, channel, channels, SPLITS
            )
            mean, squares = _merge_pair(seen, mean, squares, count, new_mean, new_squares)
            seen += count
    mean, squares = _merge_groups(seen, mean, squares)
    return mean, squares


@Kernel
def merge_stats_kernel(
    known_mean: tl.tensor,
    partials: tl.tensor,
    known_var: tl.tensor,
    known: int,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.float64,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    out_invstd: tl.tensor,
    out_scale: tl.tensor,
    out_shift: tl.tensor,
    rows: int,
    channels: int,
    rows_per_split: int,
    ROUNDS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """The norm covers `known` channels whose stats are given, then `channels` in `partials`."""
    dtype: tl.constexpr = out_mean.dtype.element_ty
    channel = tile_indices(0, TILE_CHANNELS)
    mean = load_vector(known_mean, channel, known).to(dtype)
    var = load_vector(known_var, channel, known).to(dtype)
    if partials is not None:  # noqa: SIM102, since only this test is made at compile time.
        if (tl.program_id(0) + 1) * TILE_CHANNELS > known:
            new_mean, squares = _merge_splits(
                partials, rows, rows_per_split, channel - known, channels, TILE_ROWS, ROUNDS
            )
            mean = tl.where(channel < known, mean, new_mean)
            var = tl.where(channel < known, var, squares / tl.cast(rows, dtype))

    all_channels = known + channels
    invstd = tl.rsqrt(var + tl.full((), eps, dtype))
    scale = load_vector(weight, channel, all_channels).to(dtype) * invstd
    shift = load_vector(bias, channel, all_channels).to(dtype) - mean * scale
    store_vector(out_mean, channel, all_channels, mean)
    store_vector(out_var, channel, all_channels, var)
    store_vector(out_invstd, channel, all_channels, invstd)
    store_vector(out_scale, channel, all_channels, scale)
    store_vector(out_shift, channel, all_channels, shift)


@per_layout
def _partial_launch(x: Tensor, copy: Tensor | None) -> tuple[Launch, Splits]:
    x = as_matrix(x)
    tile = tile_for(x)
    splits = tile.splits(x)
    grid, scalars = (splits.number, tile.channel_tiles(x)), strides(x=x, copy=copy)
    scalars["rows_per_split"] = splits.rows_per_split
    return Launch(partial_stats_kernel, grid, tile, x.shape, **scalars), splits


@per_layout
def _merge_launch(splits: Splits, all_channels: int, eps: float) -> Launch:
    tile = MERGE_TILE._replace(registers=255) if splits.number else VECTOR_TILE
    return Launch(
        merge_stats_kernel,
        (ceil_div(all_channels, tile.channels), 1),
        tile,
        (splits.rows, splits.channels),
        rows_per_split=splits.rows_per_split,
        known=all_channels - splits.channels,
        eps=float(eps),
        ROUNDS=splits.number > tile.rows,
    )


def batch_stats(
    norm: NormLike, x: Tensor, known: NormLike | None = None, copy: Tensor | None = None
) -> None:
    """Fill the stats, scale and shift of `norm`, whose channels are `known`'s and then `x`'s.

    `x` is also written to `copy`.
    """
    launch, splits = _partial_launch(x, copy)
    partials = splits.partials(norm.mean)
    launch(x=x, copy=copy, partials=partials)
    merge_stats(norm, partials, splits, known)


def merge_stats(
    norm: NormLike, partials: Tensor, splits: Splits, known: NormLike | None = None
) -> None:
    """`partials` holds a mean and a sum of squared distances for each split."""
    _fill(norm, (known or norm).mean, (known or norm).var, partials, splits)


def copy_stats(norm: NormLike, mean: Tensor, var: Tensor) -> None:
    """Fill the stats, scale and shift of `norm` from a given `mean` and `var`."""
    _fill(norm, mean, var, None, Splits(0, 0, 0, 0))


def _fill(
    norm: NormLike, mean: Tensor, var: Tensor, partials: Tensor | None, splits: Splits
) -> None:
    _merge_launch(splits, norm.mean.shape[0], norm.eps)(
        known_mean=mean,
        known_var=var,
        partials=partials,
        weight=norm.weight,
        bias=norm.bias,
        out_mean=norm.mean,
        out_var=norm.var,
        out_invstd=norm.invstd,
        out_scale=norm.scale,
        out_shift=norm.shift,
    )
