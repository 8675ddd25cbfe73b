"""The finished gradient of BatchNorm + ReLU, for a norm that alone reads its input.

With `d` the output's gradient where the ReLU is open, that is
`scale * d - (offset + slope * x) / rows`. A *correction* is `offset` and `slope`, `[2, channels]`,
or None for a norm in eval mode.
"""

import triton
import triton.language as tl
from torch import Tensor

from .access import aligned, load_tile, load_vector, store_tile, tile_indices, within
from .arithmetic import affine, relu_backward
from .launch import Kernel, Launch, as_matrix, per_layout, strides
from .operands import NormLike
from .tiles import tile_for


@triton.jit
def input_grad(
    grad: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    correction: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    """`grad` and `x` are tiles. The vectors are loaded here."""
    scale, shift = load_vector(scale, channel, channels), load_vector(shift, channel, channels)
    result = relu_backward(grad, affine(x, scale, shift)) * scale[None, :]
    if correction is not None:
        share = 1 / tl.cast(rows, scale.dtype)
        slope = load_vector(correction + channels, channel, channels)
        result -= affine(x, slope, load_vector(correction, channel, channels)) * share
    return result


@Kernel
def bn_relu_grad_kernel(
    grad: tl.tensor,
    grad_stride: int,
    x: tl.tensor,
    x_stride: int,
    out: tl.tensor,
    out_stride: int,
    scale: tl.tensor,
    shift: tl.tensor,
    correction: tl.tensor,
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
    result = input_grad(incoming, tile, scale, shift, correction, channel, channels, rows)
    store_tile(out, out_stride, row, channel, inside, result, ALIGN)


@per_layout
def _launch(grad: Tensor, x: Tensor, out: Tensor) -> Launch:
    x = as_matrix(x)
    tile, scalars = tile_for(x), strides(grad=grad, x=x, out=out)
    return Launch(bn_relu_grad_kernel, tile.grid(x), tile, x.shape, **scalars)


def bn_relu_grad(
    grad: Tensor, x: Tensor, norm: NormLike, correction: Tensor | None, out: Tensor
) -> None:
    """Fill `out`, which may be `grad`, with the gradient of `x`, rounded once."""
    launch = _launch(grad, x, out)
    launch(grad=grad, x=x, out=out, scale=norm.scale, shift=norm.shift, correction=correction)
