"""BatchNorm + ReLU in one pass, alone or with a transition's 2x2 average pooling."""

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
from .launch import kernel, launch, matrices, pooling
from .operands import Norm, Size
from .tiles import tile_for


@kernel
def norm_relu_kernel(
    x: tl.tensor,
    x_stride: int,
    out: tl.tensor,
    out_stride: int,
    scale: tl.tensor,
    shift: tl.tensor,
    rows: int,
    channels: int,
    lines: int,
    columns: int,
    POOLED: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    row = tile_indices(0, TILE_ROWS)
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    inside = within(row, rows, channel, channels)
    scale = load_vector(scale, channel, channels)
    shift = load_vector(shift, channel, channels)
    if POOLED:
        image, line, column = position_of(row, lines // 2, columns // 2)
        result = tl.zeros((TILE_ROWS, TILE_CHANNELS), scale.dtype)
        for tap in tl.static_range(4):
            source, _ = row_at(image, 2 * line + tap // 2, 2 * column + tap % 2, lines, columns)
            tile = load_tile(x, x_stride, source, channel, inside, ALIGN)
            result += 0.25 * relu(affine(tile, scale, shift))
    else:
        result = relu(affine(load_tile(x, x_stride, row, channel, inside, ALIGN), scale, shift))
    store_tile(out, out_stride, row, channel, inside, result, ALIGN)


def norm_relu(x: Tensor, norm: Norm, out: Tensor, pooled_from: Size | None = None) -> None:
    """Fill `out`, which may be `x`, with `relu(norm(x))`.

    With `pooled_from`, `x` holds images of that size, and `out` gets their 2x2 averages.
    """
    tile = tile_for(out)
    launch(
        norm_relu_kernel,
        tile.grid(out),
        tile,
        out,
        **matrices(x.shape[1], x=x, out=out),
        scale=norm.scale,
        shift=norm.shift,
        **pooling(pooled_from),
    )
