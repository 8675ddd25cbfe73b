"""A bottleneck's 1x1 convolution, `z = relu(first(x)) @ conv_weight.T`, on tensor cores.

The GEMM's prologue applies the first norm and its ReLU as `x` is loaded, and its epilogue may apply
the second. A program takes one tile, and several share an SM, so that one's epilogue hides behind
another's loads.
"""

import triton.language as tl
from torch import Tensor

from .access import aligned, load_transposed, store_tile, within
from .arithmetic import dot, narrow, operand
from .gemm_fusions import gemm_scalars, load_activated, store_activated
from .gemm_persistent import persistent_gemm
from .launch import Kernel, Launch, as_matrix, per_layout
from .operands import NormLike
from .tiles import Card, ceil_div, gemm_forward_tile


@Kernel
def gemm_forward_kernel(
    x: tl.tensor,
    x_stride: int,
    conv_weight: tl.tensor,
    conv_weight_stride: int,
    z: tl.tensor,
    z_stride: int,
    activated: tl.tensor,
    activated_stride: int,
    scale: tl.tensor,
    shift: tl.tensor,
    second_scale: tl.tensor,
    second_shift: tl.tensor,
    rows: int,
    channels: int,
    out_channels: int,
    TF32: tl.constexpr,
    ALIGN: tl.constexpr,
    X_ALIGN: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x.dtype.element_ty
    # Programs that read the same rows are neighbours, so that they meet in the cache.
    out_tiles = tl.cdiv(out_channels, TILE_OUT)
    row = tl.program_id(0) // out_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS)
    out_channel = tl.program_id(0) % out_tiles * TILE_OUT + tl.arange(0, TILE_OUT)
    channels, out_channels = aligned(channels, ALIGN), aligned(out_channels, OUT_ALIGN)

    total = tl.zeros((TILE_ROWS, TILE_OUT), scale.dtype.element_ty)
    for step in range(0, channels, TILE_CHANNELS):
        channel = step + tl.arange(0, TILE_CHANNELS)
        left = load_activated(
            x, x_stride, row, row < rows, channel, channels, scale, shift, TF32, ALIGN, X_ALIGN
        )
        used = within(channel, channels, out_channel, out_channels)
        weights = load_transposed(
            conv_weight, conv_weight_stride, out_channel, channel, used, ALIGN
        )
        total = dot(left, operand(weights, dtype, TF32), total)

    rounded, inside = narrow(total, dtype), within(row, rows, out_channel, out_channels)
    if z is not None:
        store_tile(z, z_stride, row, out_channel, inside, rounded, OUT_ALIGN)
    if activated is not None:
        store_activated(
            activated,
            activated_stride,
            row,
            out_channel,
            out_channels,
            inside,
            rounded,
            second_scale,
            second_shift,
            OUT_ALIGN,
        )


@per_layout
def _launch(
    card: Card, x: Tensor, conv_weight: Tensor, z: Tensor | None, activated: Tensor | None
) -> Launch | None:
    x, out_channels = as_matrix(x), conv_weight.shape[0]
    tile = gemm_forward_tile(card, x, out_channels)
    if tile is None:
        return None
    programs = ceil_div(x.shape[0], tile.rows) * tile.out_tiles(out_channels)
    scalars = gemm_scalars(card, x, conv_weight, z=z, activated=activated)
    return Launch(gemm_forward_kernel, (programs, 1), tile, x.shape, **scalars)


def bn_relu_gemm(
    card: Card,
    x: Tensor,
    first: NormLike,
    conv_weight: Tensor,
    second: NormLike,
    *,
    z: Tensor | None = None,
    activated: Tensor | None = None,
) -> None:
    """Fill `z`, or `activated` with `relu(second(z))`, or both.

    `conv_weight` is `[out_channels, channels, 1, ...]`.
    """
    if not (launch := _launch(card, x, conv_weight, z, activated)):
        return persistent_gemm(card, x, first, conv_weight, second, z, activated)
    launch(
        x=x,
        conv_weight=conv_weight,
        z=z,
        activated=activated,
        scale=first.scale,
        shift=first.shift,
        second_scale=second.scale,
        second_shift=second.shift,
    )
