"""The finished gradient of BatchNorm + ReLU, for a norm that alone reads its input."""

import triton.language as tl
from torch import Tensor

from .access import aligned, load_tile, load_vector, store_tile, tile_indices, within
from .arithmetic import bn_relu_input_grad
from .grad_sums import correction_pointers, load_correction
from .launch import Kernel, Launch, as_matrix, per_layout, strides
from .operands import NormGradsLike, NormLike
from .tiles import tile_for


@Kernel
def bn_relu_grad_kernel(
    grad: tl.tensor,
    grad_stride: int,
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
    ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    row = tile_indices(0, TILE_ROWS)
    channel, channels = tile_indices(1, TILE_CHANNELS), aligned(channels, ALIGN)
    inside = within(row, rows, channel, channels)
    incoming = load_tile(grad, grad_stride, row, channel, inside, ALIGN)
    tile = load_tile(x, x_stride, row, channel, inside, ALIGN)
    scale = load_vector(scale, channel, channels)
    shift = load_vector(shift, channel, channels)
    offset, slope = load_correction(
        mean, invstd, scale, grad_weight, grad_bias, channel, channels, rows
    )
    corrected: tl.constexpr = grad_weight is not None
    result = bn_relu_input_grad(incoming, tile, scale, shift, offset, slope, corrected)
    store_tile(out, out_stride, row, channel, inside, result, ALIGN)


@per_layout
def _launch(grad: Tensor, x: Tensor, out: Tensor) -> Launch:
    x = as_matrix(x)
    tile, scalars = tile_for(x), strides(grad=grad, x=x, out=out)
    return Launch(bn_relu_grad_kernel, tile.grid(x), tile, x.shape, **scalars)


def bn_relu_grad(grad: Tensor, x: Tensor, norm: NormLike, sums: NormGradsLike, out: Tensor) -> None:
    """Fill `out`, which may be `grad`, with the gradient of `x`, rounded once.

    `sums` are the gradients of the norm's parameters, over all rows.
    """
    _launch(grad, x, out)(grad=grad, x=x, out=out, **correction_pointers(norm, sums))
