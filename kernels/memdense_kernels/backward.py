"""The gradient of BatchNorm + ReLU, with the batch correction deferred.

With `r = rsqrt(var + eps)`, `s = weight * r` and `d` the output's gradient where the ReLU is open,
the input's gradient is `s * d - (offset + slope * (x - mean)) / rows`. `offset` and `slope` are
sums over all rows, so `norm_relu_backward` stores `s * d` and adds up the sums, and
`settle_gradient` applies them later, once for any number of norms that read the same `x`.
"""

from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

from .access import (
    load_inverse_std,
    load_parts,
    load_tile,
    load_vector,
    store_part,
    store_tile,
    tile_indices,
)
from .launch import Norm, launch, matrices, norm_arguments
from .tiles import MERGE_TILE, tile_for


class Pending(Protocol):
    """A gradient that still lacks its batch correction. `values` holds `dither * s * d`."""

    @property
    def values(self) -> Tensor: ...
    @property
    def offset(self) -> Tensor: ...
    @property
    def slope(self) -> Tensor: ...
    @property
    def dither(self) -> float: ...


@triton.jit(do_not_specialize=["rows", "span"])
def norm_relu_backward_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    eps: tl.float64,
    partials: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    span: tl.tensor,
    DITHER: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = mean.dtype.element_ty
    channel = tile_indices(1, TILE_CHANNELS)
    inverse_std = load_inverse_std(var, eps, channel, channels)
    scale = (load_vector(weight, channel, channels, dtype) * inverse_std)[None, :]
    shift = load_vector(bias, channel, channels, dtype)[None, :]
    centre = load_vector(mean, channel, channels, dtype)[None, :]

    start = tl.program_id(0).to(tl.int64) * span
    stop = tl.minimum(start + span, rows)
    total = tl.zeros((TILE_ROWS, TILE_CHANNELS), dtype)
    centred_total = tl.zeros((TILE_ROWS, TILE_CHANNELS), dtype)
    while start < stop:
        row = start + tl.arange(0, TILE_ROWS)
        inside = (row < stop)[:, None] & (channel < channels)[None, :]
        centred = load_tile(x, x_stride, row, channel, inside, dtype) - centre
        # `grad` loads as zero outside the matrix, so nothing from there reaches the sums.
        incoming = load_tile(grad, grad_stride, row, channel, inside, dtype)
        passed = tl.where(centred * scale + shift <= 0, 0.0, incoming)
        total += passed
        centred_total += passed * centred
        result = passed * (scale * DITHER)
        if ACCUMULATE:
            result += load_tile(values, values_stride, row, channel, inside, dtype)
        store_tile(values, values_stride, row, channel, inside, result)
        start += TILE_ROWS

    store_part(partials, channel, channels, tl.sum(total, 0), tl.sum(centred_total, 0))


@triton.jit
def _add_to(vector: tl.tensor, channel: tl.tensor, channels: tl.tensor, value: tl.tensor) -> None:
    total = load_vector(vector, channel, channels, value.dtype) + value
    tl.store(vector + channel, total, mask=channel < channels)


@triton.jit(do_not_specialize=["rows", "channels", "span"])
def merge_sums_kernel(
    partials: tl.tensor,
    weight: tl.tensor,
    var: tl.tensor,
    eps: tl.float64,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    offset: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    span: tl.tensor,
    FROM_BATCH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    channel = tile_indices(0, TILE_CHANNELS)
    _, totals, centred_totals = load_parts(partials, rows, span, channel, channels, TILE_ROWS)
    inverse_std = load_inverse_std(var, eps, channel, channels)
    bias_sum = tl.sum(totals, 0)
    weight_sum = tl.sum(centred_totals, 0) * inverse_std
    _add_to(grad_bias, channel, channels, bias_sum)
    _add_to(grad_weight, channel, channels, weight_sum)
    if FROM_BATCH:
        scale = load_vector(weight, channel, channels, inverse_std.dtype) * inverse_std
        _add_to(offset, channel, channels, scale * bias_sum)
        _add_to(slope, channel, channels, scale * inverse_std * weight_sum)


@triton.jit(do_not_specialize=["rows"])
def settle_gradient_kernel(
    values: tl.tensor,
    values_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    mean: tl.tensor,
    offset: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    DITHER: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = mean.dtype.element_ty
    row = tile_indices(0, TILE_ROWS)
    channel = tile_indices(1, TILE_CHANNELS)
    inside = (row < rows)[:, None] & (channel < channels)[None, :]
    centre = load_vector(mean, channel, channels, dtype)[None, :]
    row_offset = (load_vector(offset, channel, channels, dtype) / rows.to(dtype))[None, :]
    row_slope = (load_vector(slope, channel, channels, dtype) / rows.to(dtype))[None, :]

    centred = load_tile(x, x_stride, row, channel, inside, dtype) - centre
    direct = load_tile(values, values_stride, row, channel, inside, dtype) * (1.0 / DITHER)
    store_tile(out, out_stride, row, channel, inside, direct - (row_offset + row_slope * centred))


def norm_relu_backward(
    grad: Tensor,
    x: Tensor,
    norm: Norm,
    pending: Pending,
    *,
    grad_weight: Tensor,
    grad_bias: Tensor,
    from_batch: bool,
    accumulate: bool,
) -> None:
    """Add these rows' share to `grad_weight`, `grad_bias` and `pending`.

    `pending.values` is overwritten unless `accumulate` is set, and may then be `grad` itself.
    `from_batch` says that `norm` holds the statistics of `x`, so that a correction is owed.
    """
    tile = tile_for(x)
    parts, span = tile.parts(x)
    reduction = {"partials": norm.mean.new_empty(parts, 2, x.shape[1]), "span": span}
    launch(
        norm_relu_backward_kernel,
        (parts, tile.columns(x)),
        tile,
        x,
        **matrices(grad=grad, x=x, values=pending.values),
        **norm_arguments(norm),
        **reduction,
        DITHER=pending.dither,
        ACCUMULATE=accumulate,
    )
    launch(
        merge_sums_kernel,
        (MERGE_TILE.columns(x),),
        MERGE_TILE,
        x,
        weight=norm.weight,
        var=norm.var,
        eps=float(norm.eps),
        grad_weight=grad_weight,
        grad_bias=grad_bias,
        offset=pending.offset,
        slope=pending.slope,
        **reduction,
        FROM_BATCH=from_batch,
    )


def settle_gradient(pending: Pending, x: Tensor, mean: Tensor, out: Tensor) -> None:
    """Fill `out`, which may be `pending.values`, with the gradient of `x`, rounded once."""
    tile = tile_for(x)
    launch(
        settle_gradient_kernel,
        tile.grid(x),
        tile,
        x,
        **matrices(values=pending.values, x=x, out=out),
        mean=mean,
        offset=pending.offset,
        slope=pending.slope,
        DITHER=pending.dither,
    )
