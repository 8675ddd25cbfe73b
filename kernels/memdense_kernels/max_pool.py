"""BatchNorm + ReLU + max pooling, as in the stem, without ever storing the ReLU's output.

A window's positions are its *taps*, numbered in row-major order. As in torch, the first of equal
maxima wins, and NaN beats any number.
"""

from typing import NamedTuple

import torch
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
from .arithmetic import affine, bn_relu_input_grad, narrow, relu
from .bn_relu_backward import bn_relu_backward
from .grad_sums import correction_pointers, load_correction
from .launch import Kernel, Launch, as_matrix, per_layout, strides
from .operands import NormGradsLike, NormLike
from .tiles import tile_for


class Pooling(NamedTuple):
    """A square window over images of `H` by `W`, and the size of the result."""

    H: int
    W: int
    H_out: int
    W_out: int
    SIDE: int
    STRIDE: int
    PADDING: int


@Kernel
def max_pool_kernel(
    x: tl.tensor,
    x_stride: int,
    out: tl.tensor,
    out_stride: int,
    taps: tl.tensor,
    taps_stride: int,
    scale: tl.tensor,
    shift: tl.tensor,
    rows: int,
    channels: int,
    H: int,
    W: int,
    H_out: int,
    W_out: int,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """`out` gets the maxima. With `taps`, it gets the elements of `x` behind them instead."""
    row = tile_indices(0, TILE_ROWS)
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    inside = within(row, rows, channel, channels)
    scale = load_vector(scale, channel, channels)
    shift = load_vector(shift, channel, channels)
    image, h, w = position_of(row, H_out, W_out)
    top, left = h * STRIDE - PADDING, w * STRIDE - PADDING

    best = tl.full((TILE_ROWS, TILE_CHANNELS), -1.0, scale.dtype)
    best_input = tl.zeros((TILE_ROWS, TILE_CHANNELS), scale.dtype)
    best_tap = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.int32)
    for tap in tl.static_range(SIDE * SIDE):
        source, exists = row_at(image, top + tap // SIDE, left + tap % SIDE, H, W)
        present = inside & exists[:, None]
        tile = load_tile(x, x_stride, source, channel, present, ALIGN).to(scale.dtype)
        # Rounded first, so that ties are those of the plain model.
        activated = narrow(relu(affine(tile, scale, shift)), x.dtype.element_ty).to(scale.dtype)
        wins = present & ((activated > best) | (activated != activated))
        best = tl.where(wins, activated, best)
        best_input = tl.where(wins, tile, best_input)
        best_tap = tl.where(wins, tap, best_tap)

    if taps is not None:
        store_tile(taps, taps_stride, row, channel, inside, best_tap, ALIGN)
        best = best_input
    store_tile(out, out_stride, row, channel, inside, best, ALIGN)


@Kernel
def max_pool_backward_kernel(
    grad: tl.tensor,
    grad_stride: int,
    taps: tl.tensor,
    taps_stride: int,
    x: tl.tensor,
    x_stride: int,
    out: tl.tensor,
    out_stride: int,
    mean: tl.tensor,
    invstd: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    rows: int,
    channels: int,
    H: int,
    W: int,
    H_out: int,
    W_out: int,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Each element gathers from the windows that it won, so no two programs write to one place."""
    row = tile_indices(0, TILE_ROWS)
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    inside = within(row, rows, channel, channels)
    scale = load_vector(scale, channel, channels)
    shift = load_vector(shift, channel, channels)
    offset, slope = load_correction(
        mean, invstd, scale, grad_weight, grad_bias, channel, channels, rows
    )
    image, h, w = position_of(row, H, W)
    h, w = h + PADDING, w + PADDING

    REACH: tl.constexpr = (SIDE + STRIDE - 1) // STRIDE  # Windows over one element, per axis.
    total = tl.zeros((TILE_ROWS, TILE_CHANNELS), scale.dtype)
    for back in tl.static_range(REACH * REACH):
        down, across = h // STRIDE - back // REACH, w // STRIDE - back % REACH
        window, exists = row_at(image, down, across, H_out, W_out)
        tap_h, tap_w = h - down * STRIDE, w - across * STRIDE
        covered = inside & (exists & (tap_h < SIDE) & (tap_w < SIDE))[:, None]
        winner = load_tile(taps, taps_stride, window, channel, covered, ALIGN)
        incoming = load_tile(grad, grad_stride, window, channel, covered, ALIGN).to(scale.dtype)
        own_tap = (tap_h * SIDE + tap_w).to(tl.int8)
        total += tl.where(winner == own_tap[:, None], incoming, 0.0)

    tile = load_tile(x, x_stride, row, channel, inside, ALIGN)
    result = bn_relu_input_grad(total, tile, scale, shift, offset, slope, grad_weight is not None)
    store_tile(out, out_stride, row, channel, inside, result, ALIGN)


@per_layout
def _forward_launch(x: Tensor, out: Tensor, taps: Tensor | None, window: Pooling) -> Launch:
    out = as_matrix(out)
    tile, scalars = tile_for(out), strides(x=x, out=out, taps=taps) | window._asdict()
    return Launch(max_pool_kernel, tile.grid(out), tile, out.shape, **scalars)


def bn_relu_max_pool(
    x: Tensor, norm: NormLike, window: Pooling, out: Tensor, taps: Tensor | None = None
) -> None:
    launch = _forward_launch(x, out, taps, window)
    launch(x=x, out=out, taps=taps, scale=norm.scale, shift=norm.shift)


@per_layout
def _backward_launch(grad: Tensor, taps: Tensor, x: Tensor, out: Tensor, window: Pooling) -> Launch:
    x = as_matrix(x)
    tile, scalars = tile_for(x), strides(grad=grad, taps=taps, x=x, out=out) | window._asdict()
    return Launch(max_pool_backward_kernel, tile.grid(x), tile, x.shape, **scalars)


def bn_relu_max_pool_backward(
    grad: Tensor, x: Tensor, norm: NormLike, norm_grads: NormGradsLike, window: Pooling, out: Tensor
) -> None:
    """Fill `out`, which may be `x`, with the gradient of `x`. `norm_grads` must start as zeros."""
    winners, taps = x.new_empty(grad.shape), x.new_empty(grad.shape, dtype=torch.int8)
    bn_relu_max_pool(x, norm, window, winners, taps)
    # Only the winners have a gradient, so the norm's sums need no more than them.
    bn_relu_backward(grad, winners, norm, norm_grads)
    launch = _backward_launch(grad, taps, x, out, window)
    launch(grad=grad, taps=taps, x=x, out=out, **correction_pointers(norm, norm_grads))
