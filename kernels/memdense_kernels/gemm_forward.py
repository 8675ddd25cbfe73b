"""A bottleneck's 1x1 convolution, `z = relu(first(x)) @ conv_weight.T`, on tensor cores.

The GEMM's prologue applies the first norm and its ReLU as `x` is loaded, and its epilogue may apply
the second. `gemm_stats.py` has the form that takes the batch stats of `z`.
"""

from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from .access import aligned, load_tile, load_transposed, load_vector, rounded_up, store_tile, within
from .arithmetic import affine, dot, narrow, operand, relu
from .launch import Kernel, Launch, as_matrix, gemm_strides, per_layout, strides
from .operands import NormLike
from .tiles import Card, ceil_div, gemm_forward_tile


@triton.jit
def load_activated(
    x: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    TF32: tl.constexpr,
    ALIGN: tl.constexpr,
    X_ALIGN: tl.constexpr,
) -> tl.tensor:
    """The prologue: `relu(norm(x))` of the `live` rows, as `dot` takes it."""
    inside = live[:, None] & (channel < rounded_up(channels, X_ALIGN))[None, :]
    tile = load_tile(x, stride, row, channel, inside, X_ALIGN)
    # Past the last channel both vectors are zero, and so is the ReLU's output.
    scale, shift = load_vector(scale, channel, channels), load_vector(shift, channel, channels)
    activated = relu(affine(tile, scale, shift))
    if X_ALIGN > ALIGN:  # The extra channels may not have been written yet, and hold anything.
        activated = tl.where((channel < channels)[None, :], activated, 0.0)
    return operand(activated, x.dtype.element_ty, TF32)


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

    # Rounded as a stored `z` is, so that the second ReLU opens where it would for that.
    rounded, inside = narrow(total, dtype), within(row, rows, out_channel, out_channels)
    if z is not None:
        store_tile(z, z_stride, row, out_channel, inside, rounded, OUT_ALIGN)
    if activated is not None:
        out_scale = load_vector(second_scale, out_channel, out_channels)
        normed = affine(rounded, out_scale, load_vector(second_shift, out_channel, out_channels))
        store_tile(activated, activated_stride, row, out_channel, inside, relu(normed), OUT_ALIGN)


def gemm_scalars(
    card: Card, x: Tensor, conv_weight: Tensor, **outputs: Tensor | None
) -> dict[str, int]:
    """The arguments that both forward GEMMs take."""
    out_channels = conv_weight.shape[0]
    scalars = strides("OUT_ALIGN", **outputs) | {"out_channels": out_channels, "TF32": card.tf32}
    scalars["OUT_ALIGN"] = gcd(scalars["OUT_ALIGN"], out_channels)  # All outputs may be None.
    return scalars | gemm_strides(x, conv_weight)


@per_layout
def _launch(
    card: Card, x: Tensor, conv_weight: Tensor, z: Tensor | None, activated: Tensor | None
) -> Launch:
    x, out_channels = as_matrix(x), conv_weight.shape[0]
    tile = gemm_forward_tile(card, x, out_channels)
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
    _launch(card, x, conv_weight, z, activated)(
        x=x,
        conv_weight=conv_weight,
        z=z,
        activated=activated,
        scale=first.scale,
        shift=first.shift,
        second_scale=second.scale,
        second_shift=second.shift,
    )
