"""BatchNorm + ReLU + max pooling, as in the stem, without ever storing the ReLU's output.

A window's positions are its *taps*, numbered in row-major order. As in torch, the first of equal
maxima wins, and NaN beats any number.
"""

from typing import NamedTuple

import torch
import triton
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
from .arithmetic import affine, narrow, relu
from .bn_relu_backward import bn_relu_sums
from .bn_relu_grad import input_grad
from .launch import Kernel, Launch, as_matrix, per_layout, strides
from .operands import NormGradsLike, NormLike
from .tiles import ceil_div, tile_for


class Pooling(NamedTuple):
    """A square window over images of `H` by `W`, and the size of the result."""

    H: int
    W: int
    H_out: int
    W_out: int
    SIDE: int
    STRIDE: int
    PADDING: int


@triton.jit
def _clamp(position: tl.tensor, side: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(position, 0), side - 1)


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
        down, across = top + tap // SIDE, left + tap % SIDE
        if taps is None:
            # Padding is replaced by the nearest position, which lies in the window too. The ReLU
            # and the rounding keep the order, so they can wait.
            source, _ = row_at(image, _clamp(down, H), _clamp(across, W), H, W)
            tile = load_tile(x, x_stride, source, channel, inside, ALIGN)
            best = tl.maximum(best, affine(tile, scale, shift), propagate_nan=tl.PropagateNan.ALL)
        else:
            source, exists = row_at(image, down, across, H, W)
            present = inside & exists[:, None]
            tile = load_tile(x, x_stride, source, channel, present, ALIGN).to(scale.dtype)
            # Rounded first, so that ties are those of the plain model.
            activated = narrow(relu(affine(tile, scale, shift)), x.dtype.element_ty).to(scale.dtype)
            wins = present & ((activated > best) | (activated != activated))
            best = tl.where(wins, activated, best)
            best_input = tl.where(wins, tile, best_input)
            best_tap = tl.where(wins, tap, best_tap)

    if taps is None:
        store_tile(out, out_stride, row, channel, inside, relu(best), ALIGN)
    else:
        store_tile(taps, taps_stride, row, channel, inside, best_tap, ALIGN)
        store_tile(out, out_stride, row, channel, inside, best_input, ALIGN)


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
    scale: tl.tensor,
    shift: tl.tensor,
    correction: tl.tensor,
    cells: int,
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
    """Each element gathers from the windows that it won, so no two programs write to one place.

    A tile's row is a *cell*: one stride along both axes of the padded image. Each place in a cell
    is the same tap of the same neighbouring windows, so those are known at compile time.
    """
    wide: tl.constexpr = scale.dtype.element_ty
    cell = tile_indices(0, TILE_ROWS)
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    inside = within(cell, cells, channel, channels)
    image, h, w = position_of(cell, tl.cdiv(H + PADDING, STRIDE), tl.cdiv(W + PADDING, STRIDE))

    for place in tl.static_range(STRIDE * STRIDE):
        total = tl.zeros((TILE_ROWS, TILE_CHANNELS), wide)
        for tap_h in tl.static_range(place // STRIDE, SIDE, STRIDE):
            for tap_w in tl.static_range(place % STRIDE, SIDE, STRIDE):
                down, across = h - tap_h // STRIDE, w - tap_w // STRIDE
                window, exists = row_at(image, down, across, H_out, W_out)
                covered = inside & exists[:, None]
                winner = load_tile(taps, taps_stride, window, channel, covered, ALIGN)
                incoming = load_tile(grad, grad_stride, window, channel, covered, ALIGN)
                total += tl.where(winner == tap_h * SIDE + tap_w, incoming.to(wide), 0.0)

        down, across = h * STRIDE + place // STRIDE, w * STRIDE + place % STRIDE
        row, exists = row_at(image, down - PADDING, across - PADDING, H, W)
        present = inside & exists[:, None]
        tile = load_tile(x, x_stride, row, channel, present, ALIGN)
        result = input_grad(total, tile, scale, shift, correction, channel, channels, rows)
        store_tile(out, out_stride, row, channel, present, result, ALIGN)


@per_layout
def _forward_launch(x: Tensor, out: Tensor, taps: Tensor | None, window: Pooling) -> Launch:
    out = as_matrix(out)
    tile = tile_for(out)._replace(registers=128 if x.element_size() == 2 and taps is None else None)
    scalars = strides(x=x, out=out, taps=taps) | window._asdict()
    return Launch(max_pool_kernel, tile.grid(out), tile, out.shape, **scalars)


def bn_relu_max_pool(
    x: Tensor, norm: NormLike, window: Pooling, out: Tensor, taps: Tensor | None = None
) -> None:
    launch = _forward_launch(x, out, taps, window)
    launch(x=x, out=out, taps=taps, scale=norm.scale, shift=norm.shift)


@per_layout
def _backward_launch(grad: Tensor, taps: Tensor, x: Tensor, out: Tensor, window: Pooling) -> Launch:
    down, across = (ceil_div(side + window.PADDING, window.STRIDE) for side in window[:2])
    cells, x = x.shape[0] * down * across, as_matrix(x)
    tile, scalars = tile_for(x), strides(grad=grad, taps=taps, x=x, out=out) | window._asdict()
    grid = (ceil_div(cells, tile.rows), tile.channel_tiles(x))
    return Launch(max_pool_backward_kernel, grid, tile, x.shape, cells=cells, **scalars)


def bn_relu_max_pool_backward(
    grad: Tensor, x: Tensor, norm: NormLike, norm_grads: NormGradsLike, window: Pooling, out: Tensor
) -> None:
    """Fill `out`, which may be `x`, with the gradient of `x`."""
    winners, taps = x.new_empty(grad.shape), x.new_empty(grad.shape, dtype=torch.int8)
    bn_relu_max_pool(x, norm, window, winners, taps)
    # Only the winners have a gradient, so the norm's sums need no more than them.
    correction = bn_relu_sums(grad, winners, norm, norm_grads)
    launch = _backward_launch(grad, taps, x, out, window)
    launch(
        grad=grad,
        taps=taps,
        x=x,
        out=out,
        scale=norm.scale,
        shift=norm.shift,
        correction=correction,
    )
