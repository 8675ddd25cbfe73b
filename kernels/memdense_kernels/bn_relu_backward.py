"""The gradient of BatchNorm + ReLU, with BatchNorm's correction deferred.

With `d` the output's gradient where the ReLU is open, the input's gradient is
`scale * d - (offset + slope * x) / rows`. `offset` and `slope` come from sums over all rows, so
`bn_relu_backward` stores `scale * d` and adds up the sums, and `apply_bn_correction` applies them
later, once for any number of norms that read the same `x`.
"""

import triton
import triton.language as tl
from torch import Tensor

from .access import (
    aligned,
    load_tile,
    load_vector,
    position_of,
    row_at,
    split_rows,
    store_partials,
    store_tile,
    tile_indices,
    within,
)
from .arithmetic import affine, relu_backward
from .grad_sums import merge_into_correction, merge_sums
from .launch import Kernel, Launch, as_matrix, per_layout, pooling, strides
from .operands import DeferredGradLike, NormGradsLike, NormLike, Size
from .tiles import Splits, tile_for


@triton.jit
def _pooled_row(
    row: tl.tensor,
    D: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    POOL_D: tl.constexpr,
    POOL_H: tl.constexpr,
    POOL_W: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pooled row that each row goes into, if any: an odd side loses its last position."""
    d, h, w = position_of(row, H, W)
    if POOL_D > 1:
        within_volume = d % D // POOL_D
        h = tl.where(within_volume < D // POOL_D, h, H)
        d = d // D * (D // POOL_D) + within_volume
    source, exists = row_at(d, h // POOL_H, w // POOL_W, H // POOL_H, W // POOL_W)
    return source, exists


@Kernel
def bn_relu_backward_kernel(
    grad: tl.tensor,
    grad_stride: int,
    x: tl.tensor,
    x_stride: int,
    previous: tl.tensor,
    previous_stride: int,
    out: tl.tensor,
    out_stride: int,
    mean: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    partials: tl.tensor,
    rows: int,
    channels: int,
    rows_per_split: int,
    D: int,
    H: int,
    W: int,
    POOL_D: tl.constexpr,
    POOL_H: tl.constexpr,
    POOL_W: tl.constexpr,
    DITHER: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    mean = load_vector(mean, channel, channels)
    scale = load_vector(scale, channel, channels)
    shift = load_vector(shift, channel, channels)

    TAPS: tl.constexpr = POOL_D * POOL_H * POOL_W
    first, stop = split_rows(tl.program_id(0), rows_per_split, rows)
    total = tl.zeros((TILE_ROWS, TILE_CHANNELS), scale.dtype)
    centred_total = tl.zeros((TILE_ROWS, TILE_CHANNELS), scale.dtype)
    for start in range(first, stop, TILE_ROWS):
        row = start + tl.arange(0, TILE_ROWS)
        inside = within(row, stop, channel, channels)
        tile = load_tile(x, x_stride, row, channel, inside, ALIGN).to(scale.dtype)
        # `grad` loads as zero outside the matrix, so nothing from there reaches the sums.
        if TAPS > 1:
            source, pooled = _pooled_row(row, D, H, W, POOL_D, POOL_H, POOL_W)
            incoming = load_tile(
                grad, grad_stride, source, channel, inside & pooled[:, None], ALIGN
            )
            incoming = incoming.to(scale.dtype) * (1.0 / TAPS)
        else:
            incoming = load_tile(grad, grad_stride, row, channel, inside, ALIGN)
        masked_grad = relu_backward(incoming, affine(tile, scale, shift))
        total += masked_grad
        centred_total += masked_grad * (tile - mean[None, :])
        if out is not None:
            result = masked_grad * (scale * DITHER)[None, :]
            if previous is not None:
                stored = load_tile(previous, previous_stride, row, channel, inside, ALIGN)
                result += stored.to(scale.dtype)
            store_tile(out, out_stride, row, channel, inside, result, ALIGN)

    sums = tl.sum(total, 0), tl.sum(centred_total, 0)
    store_partials(partials, tl.program_id(0), channel, channels, sums[0], sums[1])


@Kernel
def bn_correction_kernel(
    values: tl.tensor,
    values_stride: int,
    x: tl.tensor,
    x_stride: int,
    out: tl.tensor,
    out_stride: int,
    offset: tl.tensor,
    slope: tl.tensor,
    rows: int,
    channels: int,
    DITHER: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = offset.dtype.element_ty
    row = tile_indices(0, TILE_ROWS)
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    inside = within(row, rows, channel, channels)
    offset = load_vector(offset, channel, channels) / tl.cast(rows, dtype)
    slope = load_vector(slope, channel, channels) / tl.cast(rows, dtype)

    correction = affine(load_tile(x, x_stride, row, channel, inside, ALIGN), slope, offset)
    direct = load_tile(values, values_stride, row, channel, inside, ALIGN).to(dtype)
    store_tile(out, out_stride, row, channel, inside, direct * (1.0 / DITHER) - correction, ALIGN)


@per_layout
def _backward_launch(
    grad: Tensor,
    x: Tensor,
    out: Tensor | None,
    accumulate: bool,
    dither: float,
    pool: Size,
) -> tuple[Launch, Splits]:
    geometry, x = pooling(x, pool), as_matrix(x)
    tile = tile_for(x)
    splits = tile.splits(x)
    launch = Launch(
        bn_relu_backward_kernel,
        (splits.number, tile.channel_tiles(x)),
        tile,
        x.shape,
        rows_per_split=splits.rows_per_split,
        DITHER=dither,
        **strides(grad=grad, x=x, previous=out if accumulate else None, out=out),
        **geometry,
    )
    return launch, splits


def _partial_sums(
    grad: Tensor,
    x: Tensor,
    norm: NormLike,
    deferred: DeferredGradLike | None,
    accumulate: bool,
    pool: Size,
) -> tuple[Tensor, Splits]:
    out, dither = (deferred.values, deferred.dither) if deferred else (None, 1.0)
    launch, splits = _backward_launch(grad, x, out, accumulate, dither, pool)
    partials = splits.partials(norm.mean)
    launch(
        grad=grad,
        x=x,
        previous=out if accumulate else None,
        out=out,
        mean=norm.mean,
        scale=norm.scale,
        shift=norm.shift,
        partials=partials,
    )
    return partials, splits


def bn_relu_backward(
    grad: Tensor,
    x: Tensor,
    norm: NormLike,
    norm_grads: NormGradsLike,
    deferred: DeferredGradLike,
    *,
    accumulate: bool,
    pool: Size = (),
) -> None:
    """Add these rows' share to `norm_grads` and to `deferred`.

    `deferred.values` is overwritten unless `accumulate` is set, and may then be `grad` itself.
    With `pool`, `x` is `[images, *size, channels]`, and `grad` is that of its windows' averages.
    """
    partials, splits = _partial_sums(grad, x, norm, deferred, accumulate, pool)
    merge_sums(partials, splits, norm, norm_grads, deferred)


def bn_relu_sums(
    grad: Tensor, x: Tensor, norm: NormLike, norm_grads: NormGradsLike
) -> Tensor | None:
    """Add to `norm_grads`, and return the correction that `bn_relu_grad` takes."""
    return merge_into_correction(*_partial_sums(grad, x, norm, None, False, ()), norm, norm_grads)


@per_layout
def _correction_launch(values: Tensor, x: Tensor, out: Tensor, dither: float) -> Launch:
    x = as_matrix(x)
    tile, scalars = tile_for(x), strides(values=values, x=x, out=out)
    return Launch(bn_correction_kernel, tile.grid(x), tile, x.shape, DITHER=dither, **scalars)


def apply_bn_correction(deferred: DeferredGradLike, x: Tensor, out: Tensor) -> None:
    """Fill `out`, which may be `deferred.values`, with the gradient of `x`, rounded once."""
    launch = _correction_launch(deferred.values, x, out, deferred.dither)
    launch(values=deferred.values, x=x, out=out, offset=deferred.offset, slope=deferred.slope)
