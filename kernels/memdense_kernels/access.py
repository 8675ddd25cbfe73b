"""Device functions that the kernels share: indexing, loading and storing."""

import triton
import triton.language as tl

from .launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def tile_indices(axis: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """This program's indices along a grid axis. 64-bit: a buffer may pass 2^31 elements."""
    return tl.program_id(axis).to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load_vector(
    vector: tl.tensor, channel: tl.tensor, channels: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    # Ones outside keep rsqrt finite.
    return tl.load(vector + channel, mask=channel < channels, other=1.0).to(dtype)


@triton.jit
def load_inverse_std(
    var: tl.tensor, eps: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    dtype: tl.constexpr = var.dtype.element_ty
    return tl.rsqrt(load_vector(var, channel, channels, dtype) + tl.full((), eps, dtype))


@triton.jit
def load_tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    address = matrix + row[:, None] * stride + channel[None, :]
    return tl.load(address, mask=inside, other=0.0).to(dtype)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    value: tl.tensor,
) -> None:
    dtype: tl.constexpr = matrix.dtype.element_ty
    if _INTERPRETED and dtype == tl.bfloat16:
        # The interpreter truncates to bfloat16 where a GPU rounds to nearest even.
        bits = value.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True)
        value = tl.where(value == value, rounded, value)
    tl.store(matrix + row[:, None] * stride + channel[None, :], value.to(dtype), mask=inside)


@triton.jit
def store_part(
    partials: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> None:
    """Leave this program's two results in `partials`, which is `[parts, 2, channels]`."""
    address = partials + tl.program_id(0) * 2 * channels + channel
    tl.store(address, first, mask=channel < channels)
    tl.store(address + channels, second, mask=channel < channels)


@triton.jit
def load_parts(
    partials: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    MAX_PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each part's row count `[MAX_PARTS, 1]` and two results, all zero past the last part."""
    part = tl.arange(0, MAX_PARTS)[:, None]
    count = tl.minimum(tl.maximum(rows - part.to(tl.int64) * span, 0), span)
    inside = (count > 0) & (channel < channels)[None, :]
    address = partials + part * 2 * channels + channel[None, :]
    first = tl.load(address, mask=inside, other=0.0)
    second = tl.load(address + channels, mask=inside, other=0.0)
    return count.to(first.dtype), first, second
