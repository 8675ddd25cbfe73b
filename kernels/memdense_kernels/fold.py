"""Folding neighbouring positions into channels (space to depth), with padding and a cast.

Tensor cores are slow on an image's one to three channels. Folded by 2x2, a 7x7 convolution of
stride 2 is a 4x4 one of stride 1, over four times the channels.
"""

from math import prod
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .access import position_of, store_tile, tile_indices
from .launch import Kernel, Launch, in_3d, per_layout
from .operands import Size
from .tiles import ceil_div, fold_tile, next_power_of_2


class Folding(NamedTuple):
    """Per axis: output position `i` holds `span` input positions, from `i * stride - padding`."""

    size: Size  # Of the output.
    span: Size  # Powers of two.
    stride: Size
    padding: Size


@Kernel
def fold_kernel(
    x: tl.tensor,
    image_stride: int,
    d_stride: int,
    h_stride: int,
    w_stride: int,
    channel_stride: int,
    out: tl.tensor,
    rows: int,
    in_channels: int,
    D: int,
    H: int,
    W: int,
    D_out: int,
    H_out: int,
    W_out: int,
    SPAN: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """A tile is as wide as `out`, whose channels are `[*SPAN, padded channels]`."""
    PADDED: tl.constexpr = TILE_CHANNELS // (SPAN[0] * SPAN[1] * SPAN[2])
    row, column = tile_indices(0, TILE_ROWS), tl.arange(0, TILE_CHANNELS)
    plane, h, w = position_of(row, H_out, W_out)
    d = plane % D_out * STRIDE[0] - PADDING[0]
    h, w = h * STRIDE[1] - PADDING[1], w * STRIDE[2] - PADDING[2]
    channel, tap = column % PADDED, column // PADDED
    tap_d, tap_h, tap_w = tap // (SPAN[1] * SPAN[2]), tap // SPAN[2] % SPAN[1], tap % SPAN[2]

    corner = (plane // D_out).to(tl.int64) * image_stride + d.to(tl.int64) * d_stride
    corner += h.to(tl.int64) * h_stride + w.to(tl.int64) * w_stride
    reach = channel.to(tl.int64) * channel_stride + tap_d.to(tl.int64) * d_stride
    reach += tap_h.to(tl.int64) * h_stride + tap_w.to(tl.int64) * w_stride
    d, h, w = d[:, None] + tap_d[None, :], h[:, None] + tap_h[None, :], w[:, None] + tap_w[None, :]
    live = (row < rows)[:, None]
    exists = live & (channel < in_channels)[None, :] & (d >= 0) & (d < D)
    exists &= (h >= 0) & (h < H) & (w >= 0) & (w < W)
    value = tl.load(x + corner[:, None] + reach[None, :], mask=exists, other=0)
    store_tile(out, TILE_CHANNELS, row, column, live, value, 1)


@per_layout
def _launch(x: Tensor, folding: Folding) -> tuple[Launch, Size]:
    images, *size, in_channels = x.shape
    image_stride, *steps, channel_stride = x.stride()
    rows, channels = images * prod(folding.size), prod(folding.span) * next_power_of_2(in_channels)
    names = ("d_stride", "h_stride", "w_stride", "D", "H", "W", "D_out", "H_out", "W_out")
    values = (*in_3d(steps, 0), *in_3d(size), *in_3d(folding.size))
    tile = fold_tile(channels)
    launch = Launch(
        fold_kernel,
        (ceil_div(rows, tile.rows), 1),
        tile,
        (rows, channels),
        image_stride=image_stride,
        channel_stride=channel_stride,
        in_channels=in_channels,
        SPAN=in_3d(folding.span),
        STRIDE=in_3d(folding.stride),
        PADDING=in_3d(folding.padding, 0),
        **dict(zip(names, values, strict=True)),
    )
    return launch, (images, *folding.size, channels)


def fold(x: Tensor, folding: Folding, dtype: torch.dtype) -> Tensor:
    """`x` is `[images, *size, channels]` with any strides. Its channels are padded to 2^n."""
    launch, shape = _launch(x, folding)
    out = x.new_empty(shape, dtype=dtype)
    launch(x=x, out=out)
    return out
