"""The prologue and the epilogue that the two forward GEMMs share, and their arguments."""

from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from .access import load_tile, load_vector, rounded_up, store_tile
from .arithmetic import affine, operand, relu
from .launch import gemm_strides, strides
from .tiles import Card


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


@triton.jit
def store_activated(
    activated: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    z: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    ALIGN: tl.constexpr,
) -> None:
    """The epilogue: `relu(norm(z))` of a tile that is rounded as a stored `z` would be."""
    scale, shift = load_vector(scale, channel, channels), load_vector(shift, channel, channels)
    store_tile(activated, stride, row, channel, inside, relu(affine(z, scale, shift)), ALIGN)


def gemm_scalars(
    card: Card, x: Tensor, conv_weight: Tensor, **outputs: Tensor | None
) -> dict[str, int]:
    """The arguments that both forward GEMMs take."""
    out_channels = conv_weight.shape[0]
    scalars = strides("OUT_ALIGN", **outputs) | {"out_channels": out_channels, "TF32": card.tf32}
    scalars["OUT_ALIGN"] = gcd(scalars["OUT_ALIGN"], out_channels)  # All outputs may be None.
    return scalars | gemm_strides(x, conv_weight)
