"""BatchNorm + ReLU in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from .access import load_inverse_std, load_tile, load_vector, store_tile, tile_indices
from .launch import Norm, launch, matrices, norm_arguments
from .tiles import tile_for


@triton.jit(do_not_specialize=["rows"])
def norm_relu_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    eps: tl.float64,
    rows: tl.tensor,
    channels: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = mean.dtype.element_ty
    row = tile_indices(0, TILE_ROWS)
    channel = tile_indices(1, TILE_CHANNELS)
    inside = (row < rows)[:, None] & (channel < channels)[None, :]
    inverse_std = load_inverse_std(var, eps, channel, channels)
    scale = (load_vector(weight, channel, channels, dtype) * inverse_std)[None, :]
    shift = load_vector(bias, channel, channels, dtype)[None, :]
    centre = load_vector(mean, channel, channels, dtype)[None, :]

    normed = (load_tile(x, x_stride, row, channel, inside, dtype) - centre) * scale + shift
    # Not `tl.maximum`: it drops NaN, which would hide an overflow from GradScaler.
    store_tile(out, out_stride, row, channel, inside, tl.where(normed < 0, 0.0, normed))


def norm_relu(x: Tensor, norm: Norm, out: Tensor) -> None:
    """Fill `out`, which may be `x`, with `relu(norm(x))`."""
    tile = tile_for(x)
    launch(
        norm_relu_kernel, tile.grid(x), tile, x, **matrices(x=x, out=out), **norm_arguments(norm)
    )
