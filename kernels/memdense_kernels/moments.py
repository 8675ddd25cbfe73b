"""Fitting a norm to a batch, in one pass and without atomics, so results repeat exactly."""

import triton
import triton.language as tl
from torch import Tensor

from .access import (
    aligned,
    load_parts,
    load_tile,
    load_vector,
    part_rows,
    store_part,
    store_tile,
    store_vector,
    tile_indices,
    within,
)
from .launch import kernel, launch, matrices
from .operands import Norm
from .tiles import MERGE_TILE, ceil_div, tile_for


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


@kernel
def partial_moments_kernel(
    x: tl.tensor,
    x_stride: int,
    copy: tl.tensor,
    copy_stride: int,
    partials: tl.tensor,
    rows: int,
    channels: int,
    span: int,
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = partials.dtype.element_ty
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    first, stop = part_rows(tl.program_id(0), span, rows)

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
    part_mean, part_squares = _merge_groups(count.to(dtype), mean, squares)
    store_part(partials, tl.program_id(0), channel, channels, part_mean, part_squares)


@kernel
def fit_norm_kernel(
    partials: tl.tensor,
    known_mean: tl.tensor,
    known_var: tl.tensor,
    known: int,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.float64,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    out_inverse_std: tl.tensor,
    out_scale: tl.tensor,
    out_shift: tl.tensor,
    rows: int,
    channels: int,
    span: int,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """The norm covers `known` channels whose moments are given, then `channels` in `partials`."""
    dtype: tl.constexpr = partials.dtype.element_ty
    channel = tile_indices(0, TILE_CHANNELS)
    count, means, squares = load_parts(partials, rows, span, channel - known, channels, TILE_ROWS)
    mean, squares = _merge_groups(count, means, squares)
    var = squares / tl.cast(rows, dtype)
    mean = tl.where(channel < known, load_vector(known_mean, channel, known), mean)
    var = tl.where(channel < known, load_vector(known_var, channel, known), var)

    width = known + channels
    inverse_std = tl.rsqrt(var + tl.full((), eps, dtype))
    scale = load_vector(weight, channel, width).to(dtype) * inverse_std
    shift = load_vector(bias, channel, width).to(dtype) - mean * scale
    store_vector(out_mean, channel, width, mean)
    store_vector(out_var, channel, width, var)
    store_vector(out_inverse_std, channel, width, inverse_std)
    store_vector(out_scale, channel, width, scale)
    store_vector(out_shift, channel, width, shift)


def fit_norm(norm: Norm, x: Tensor, known: Norm | None = None, copy: Tensor | None = None) -> None:
    """Fill the vectors of `norm`, which reads the channels of `known` and then those of `x`.

    `x` is also written to `copy`.
    """
    tile = tile_for(x)
    parts, span = tile.parts(x)
    partials = norm.mean.new_empty(parts, 2, x.shape[1])
    grid = (parts, tile.columns(x))
    arguments = matrices(x.shape[1], x=x, copy=copy)
    launch(partial_moments_kernel, grid, tile, x, **arguments, partials=partials, span=span)
    fit_norm_to_partials(norm, x, partials, span, known)


def fit_norm_to_partials(
    norm: Norm, like: Tensor, partials: Tensor, span: int, known: Norm | None = None
) -> None:
    """`partials` holds a mean and a sum of squared distances for every `span` rows of `like`."""
    width = norm.mean.shape[0]
    launch(
        fit_norm_kernel,
        (ceil_div(width, MERGE_TILE.channels),),
        MERGE_TILE,
        like,
        partials=partials,
        span=span,
        known=width - like.shape[1],
        known_mean=(known or norm).mean,
        known_var=(known or norm).var,
        weight=norm.weight,
        bias=norm.bias,
        eps=float(norm.eps),
        out_mean=norm.mean,
        out_var=norm.var,
        out_inverse_std=norm.inverse_std,
        out_scale=norm.scale,
        out_shift=norm.shift,
    )
