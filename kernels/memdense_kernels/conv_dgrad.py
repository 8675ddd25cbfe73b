"""The second half of the backward pass of BN-ReLU-3x3: dgrad, finished with the norm's sums.

A program reads only the tile of `z`, the norm's input, that it writes, so it can write over it. All
activations are contiguous, and the conv weight is `[out_channels, 3, 3, channels]` in memory.
"""

import triton.language as tl
from torch import Tensor

from .access import load_tile, store_tile, taps_inside, within
from .arithmetic import dot, operand
from .bn_relu_grad import input_grad
from .launch import Kernel, Launch, as_matrix, conv_scalars, per_layout
from .operands import NormLike
from .tiles import conv_dgrad_tile


@Kernel
def conv_dgrad_kernel(
    grad: tl.tensor,
    z: tl.tensor,
    conv_weight: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    correction: tl.tensor,
    rows: int,
    H: int,
    W: int,
    CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    dtype: tl.constexpr = z.dtype.element_ty
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    out_channel, inside = tl.arange(0, TILE_OUT), within(row, rows, channel, CHANNELS)
    feeds = taps_inside(row, row < rows, H, W)
    tile = load_tile(z, CHANNELS, row, channel, inside, 1)

    used = within(out_channel, OUT_CHANNELS, channel, CHANNELS)
    total = tl.zeros((TILE_CHANNELS, TILE_ROWS), scale.dtype.element_ty)
    for tap in range(9):
        source = row - (tap // 3 - 1) * W - (tap % 3 - 1)
        present = ((feeds >> tap) & 1 != 0)[:, None] & (out_channel < OUT_CHANNELS)[None, :]
        incoming = load_tile(grad, OUT_CHANNELS, source, out_channel, present, 1)
        at = conv_weight + (out_channel[:, None] * 9 + tap) * CHANNELS + channel[None, :]
        weights = operand(tl.load(at, mask=used, other=0), dtype, False)
        total = dot(tl.trans(weights), tl.trans(operand(incoming, dtype, False)), total)

    result = input_grad(tl.trans(total), tile, scale, shift, correction, channel, CHANNELS, rows)
    store_tile(out, CHANNELS, row, channel, inside, result, 1)


@per_layout
def _launch(z: Tensor, conv_weight: Tensor) -> Launch:
    tile, matrix = conv_dgrad_tile(conv_weight), as_matrix(z)
    scalars = conv_scalars(z.shape, conv_weight)
    return Launch(conv_dgrad_kernel, tile.grid(matrix), tile, matrix.shape, **scalars)


def bn_relu_conv_dgrad(
    grad: Tensor,
    z: Tensor,
    norm: NormLike,
    correction: Tensor | None,
    conv_weight: Tensor,
    out: Tensor,
) -> None:
    """Fill `out`, which may be `z`, with the gradient of `z`, rounded once.

    `correction` is what `bn_relu_conv_wgrad` returned.
    """
    launch = _launch(z, conv_weight)
    launch(
        grad=grad,
        z=z,
        conv_weight=conv_weight,
        out=out,
        scale=norm.scale,
        shift=norm.shift,
        correction=correction,
    )
