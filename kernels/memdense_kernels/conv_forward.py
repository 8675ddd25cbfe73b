"""A layer's 3x3 convolution as an implicit GEMM, written straight into the block's buffer.

`x` is contiguous, and the conv weight is `[out_channels, 3, 3, channels]` in memory. A model has
one width of each, so both are constants. The nine positions of the window are its *taps*.
"""

import triton.language as tl
from torch import Tensor

from .access import store_partials, store_tile, within
from .arithmetic import dot, narrow, operand
from .batch_stats import merge_stats
from .launch import Kernel, Launch, as_matrix, conv_scalars, per_layout, strides
from .operands import NormLike
from .tiles import Card, Splits, ceil_div, conv_forward_tile


@Kernel
def conv_forward_kernel(
    x: tl.tensor,
    conv_weight: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    partials: tl.tensor,
    rows: int,
    H: int,
    W: int,
    CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x.dtype.element_ty
    wide: tl.constexpr = tl.float64 if dtype == tl.float64 else tl.float32
    first, out_channel = tl.program_id(0) * TILE_ROWS, tl.arange(0, TILE_OUT)
    row = first + tl.arange(0, TILE_ROWS)
    live, h, w = row < rows, row // W % H, row % W

    total = tl.zeros((TILE_ROWS, TILE_OUT), wide)
    for step in range(9 * ((CHANNELS + TILE_CHANNELS - 1) // TILE_CHANNELS)):
        tap, channel = step % 9, step // 9 * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
        down, across = tap // 3 - 1, tap % 3 - 1
        exists = live & (h + down >= 0) & (h + down < H) & (w + across >= 0) & (w + across < W)
        source = (row + down * W + across).to(tl.int64)
        present = exists[:, None] & (channel < CHANNELS)[None, :]
        tile = tl.load(x + source[:, None] * CHANNELS + channel[None, :], mask=present, other=0)
        at = conv_weight + (out_channel[None, :] * 9 + tap) * CHANNELS + channel[:, None]
        weights = tl.load(at, mask=within(channel, CHANNELS, out_channel, OUT_CHANNELS), other=0)
        total = dot(operand(tile, dtype, False), operand(weights, dtype, False), total)

    result, inside = narrow(total, dtype), within(row, rows, out_channel, OUT_CHANNELS)
    store_tile(out, out_stride, row, out_channel, inside, result, OUT_ALIGN)
    if partials is not None:
        # Each tile is a split of its own. Its rows past the last are zero.
        mean = tl.sum(result.to(wide), 0) / tl.minimum(rows - first, TILE_ROWS).to(wide)
        distance = tl.where(live[:, None], result.to(wide) - mean[None, :], 0.0)
        squares = tl.sum(distance * distance, 0)
        store_partials(partials, tl.program_id(0), out_channel, OUT_CHANNELS, mean, squares)


@per_layout
def has_conv(card: Card, x: Tensor, conv_weight: Tensor) -> bool:
    """Whether `conv` has a tile for these."""
    return conv_forward_tile(card, x, conv_weight) is not None


@per_layout
def _launch(card: Card, x: Tensor, conv_weight: Tensor, out: Tensor) -> tuple[Launch, Splits]:
    tile = conv_forward_tile(card, x, conv_weight)
    assert tile
    rows, out_channels = shape = as_matrix(out).shape
    splits = Splits(ceil_div(rows, tile.rows), tile.rows, rows, out_channels)
    scalars = conv_scalars(x.shape, conv_weight) | strides("OUT_ALIGN", out=out)
    return Launch(conv_forward_kernel, (splits.number, 1), tile, shape, **scalars), splits


def conv(
    card: Card,
    x: Tensor,
    conv_weight: Tensor,
    out: Tensor,
    norm: NormLike | None = None,
    known: NormLike | None = None,
) -> None:
    """Fill `out`, and the stats of any `norm`, whose channels are `known`'s and then `out`'s."""
    launch, splits = _launch(card, x, conv_weight, out)
    partials = splits.partials(norm.mean) if norm else None
    launch(x=x, conv_weight=conv_weight, out=out, partials=partials)
    if norm and partials is not None:
        merge_stats(norm, partials, splits, known)
