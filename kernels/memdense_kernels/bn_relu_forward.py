"""BatchNorm + ReLU in one pass, alone or with a transition's average pooling."""

import triton.language as tl
from torch import Tensor

from .access import (
    aligned,
    load_tile,
    load_vector,
    position_of,
    row_at,
    store_tile,
    tile_indices,
    within,
)
from .arithmetic import affine, relu
from .launch import Kernel, Launch, as_matrix, per_layout, pooling, strides
from .operands import NormLike, Size
from .tiles import tile_for


@Kernel
def bn_relu_kernel(
    x: tl.tensor,
    x_stride: int,
    out: tl.tensor,
    out_stride: int,
    scale: tl.tensor,
    shift: tl.tensor,
    rows: int,
    channels: int,
    D: int,
    H: int,
    W: int,
    POOL_D: tl.constexpr,
    POOL_H: tl.constexpr,
    POOL_W: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    row = tile_indices(0, TILE_ROWS)
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    inside = within(row, rows, channel, channels)
    scale = load_vector(scale, channel, channels)
    shift = load_vector(shift, channel, channels)
    TAPS: tl.constexpr = POOL_D * POOL_H * POOL_W
    if TAPS > 1:
        d, h, w = position_of(row, H // POOL_H, W // POOL_W)
        if POOL_D > 1:
            d = d // (D // POOL_D) * D + d % (D // POOL_D) * POOL_D
        result = tl.zeros((TILE_ROWS, TILE_CHANNELS), scale.dtype)
        for tap in tl.static_range(TAPS):
            down, across = POOL_H * h + tap // POOL_W % POOL_H, POOL_W * w + tap % POOL_W
            source, _ = row_at(d + tap // (POOL_H * POOL_W), down, across, H, W)
            tile = load_tile(x, x_stride, source, channel, inside, ALIGN)
            result += relu(affine(tile, scale, shift)) * (1.0 / TAPS)
    else:
        result = relu(affine(load_tile(x, x_stride, row, channel, inside, ALIGN), scale, shift))
    store_tile(out, out_stride, row, channel, inside, result, ALIGN)


@per_layout
def _launch(x: Tensor, out: Tensor, pool: Size) -> Launch:
    out = as_matrix(out)
    tile, scalars = tile_for(out), strides(x=x, out=out) | pooling(x, pool)
    return Launch(bn_relu_kernel, tile.grid(out), tile, out.shape, **scalars)


def bn_relu(x: Tensor, norm: NormLike, out: Tensor, pool: Size = ()) -> None:
    """Fill `out`, which may be `x`, with `relu(norm(x))`.

    With `pool`, `x` is `[images, *size, channels]`, and `out` gets its windows' averages.
    """
    _launch(x, out, pool)(x=x, out=out, scale=norm.scale, shift=norm.shift)
