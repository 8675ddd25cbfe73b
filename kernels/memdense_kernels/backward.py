"""The gradient of BatchNorm + ReLU, with the batch correction deferred.

With `d` the output's gradient where the ReLU is open, the input's gradient is
`scale * d - (offset + slope * x) / rows`. `offset` and `slope` come from sums over all rows, so
`norm_relu_backward` stores `scale * d` and adds up the sums, and `settle_gradient` applies them
later, once for any number of norms that read the same `x`.
"""

import triton
import triton.language as tl
from torch import Tensor

from .access import (
    aligned,
    load_tile,
    load_vector,
    part_rows,
    position_of,
    row_at,
    store_part,
    store_tile,
    tile_indices,
    within,
)
from .arithmetic import affine, through_relu
from .launch import kernel, launch, matrices, pooling
from .operands import Norm, NormGrads, Pending, Size
from .sums import merge_sums
from .tiles import tile_for


@triton.jit
def _pooled_row(
    row: tl.tensor, planes: tl.tensor, lines: tl.tensor, columns: tl.tensor, AXES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The average that each row goes into, if any: an odd side loses its last position."""
    TALL: tl.constexpr = 2 if AXES > 1 else 1
    plane, line, column = position_of(row, lines, columns)
    if AXES == 3:
        within_volume = plane % planes // 2
        line = tl.where(within_volume < planes // 2, line, lines)
        plane = plane // planes * (planes // 2) + within_volume
    source, exists = row_at(plane, line // TALL, column // 2, lines // TALL, columns // 2)
    return source, exists


@kernel
def norm_relu_backward_kernel(
    grad: tl.tensor,
    grad_stride: int,
    x: tl.tensor,
    x_stride: int,
    earlier: tl.tensor,
    earlier_stride: int,
    out: tl.tensor,
    out_stride: int,
    mean: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    partials: tl.tensor,
    rows: int,
    channels: int,
    span: int,
    planes: int,
    lines: int,
    columns: int,
    POOLED_AXES: tl.constexpr,
    DITHER: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    mean = load_vector(mean, channel, channels)
    scale = load_vector(scale, channel, channels)
    shift = load_vector(shift, channel, channels)

    first, stop = part_rows(tl.program_id(0), span, rows)
    total = tl.zeros((TILE_ROWS, TILE_CHANNELS), scale.dtype)
    centred_total = tl.zeros((TILE_ROWS, TILE_CHANNELS), scale.dtype)
    for start in range(first, stop, TILE_ROWS):
        row = start + tl.arange(0, TILE_ROWS)
        inside = within(row, stop, channel, channels)
        tile = load_tile(x, x_stride, row, channel, inside, ALIGN).to(scale.dtype)
        # `grad` loads as zero outside the matrix, so nothing from there reaches the sums.
        if POOLED_AXES:
            source, pooled = _pooled_row(row, planes, lines, columns, POOLED_AXES)
            incoming = load_tile(
                grad, grad_stride, source, channel, inside & pooled[:, None], ALIGN
            )
            incoming = incoming.to(scale.dtype) * (1.0 / (1 << POOLED_AXES))
        else:
            incoming = load_tile(grad, grad_stride, row, channel, inside, ALIGN)
        passed = through_relu(incoming, affine(tile, scale, shift))
        total += passed
        centred_total += passed * (tile - mean[None, :])
        if out is not None:
            result = passed * (scale * DITHER)[None, :]
            if earlier is not None:
                stored = load_tile(earlier, earlier_stride, row, channel, inside, ALIGN)
                result += stored.to(scale.dtype)
            store_tile(out, out_stride, row, channel, inside, result, ALIGN)

    sums = tl.sum(total, 0), tl.sum(centred_total, 0)
    store_part(partials, tl.program_id(0), channel, channels, sums[0], sums[1])


@kernel
def settle_gradient_kernel(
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

    owed = affine(load_tile(x, x_stride, row, channel, inside, ALIGN), slope, offset)
    direct = load_tile(values, values_stride, row, channel, inside, ALIGN).to(dtype)
    store_tile(out, out_stride, row, channel, inside, direct * (1.0 / DITHER) - owed, ALIGN)


def norm_relu_backward(
    grad: Tensor,
    x: Tensor,
    norm: Norm,
    norm_grads: NormGrads,
    pending: Pending | None = None,
    *,
    accumulate: bool = False,
    pooled_from: Size | None = None,
) -> None:
    """Add these rows' share to `norm_grads`, and to `pending` if there is one.

    `pending.values` is overwritten unless `accumulate` is set, and may then be `grad` itself.
    `pooled_from` is as it was in `norm_relu`.
    """
    tile = tile_for(x)
    parts, span = tile.parts(x)
    partials = norm.mean.new_empty(parts, 2, x.shape[1])
    values = pending.values if pending else None
    launch(
        norm_relu_backward_kernel,
        (parts, tile.columns(x)),
        tile,
        x,
        **matrices(x.shape[1], grad=grad, x=x, earlier=values if accumulate else None, out=values),
        mean=norm.mean,
        scale=norm.scale,
        shift=norm.shift,
        partials=partials,
        span=span,
        DITHER=pending.dither if pending else 1.0,
        **pooling(pooled_from),
    )
    merge_sums(partials, span, x, norm, norm_grads, pending)


def settle_gradient(pending: Pending, x: Tensor, out: Tensor) -> None:
    """Fill `out`, which may be `pending.values`, with the gradient of `x`, rounded once."""
    tile = tile_for(x)
    launch(
        settle_gradient_kernel,
        tile.grid(x),
        tile,
        x,
        **matrices(x.shape[1], values=pending.values, x=x, out=out),
        offset=pending.offset,
        slope=pending.slope,
        DITHER=pending.dither,
    )
