"""Device functions that the kernels share: indexing, loading and storing."""

import triton
import triton.language as tl

from .arithmetic import dot, narrow, operand


@triton.jit
def tile_indices(axis: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """This program's indices along a grid axis."""
    return tl.program_id(axis).to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def split_rows(
    split: tl.tensor, rows_per_split: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first row of one split of a reduction, and the row after its last."""
    start = split.to(tl.int64) * rows_per_split
    return start, tl.minimum(start + rows_per_split, rows)


@triton.jit
def aligned(size: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`size` itself, which `ALIGN` divides, in a form from which the compiler can tell."""
    return size // ALIGN * ALIGN


@triton.jit
def rounded_up(size: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return aligned(size + (ALIGN - 1), ALIGN)


@triton.jit
def within(row: tl.tensor, rows: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return (row < rows)[:, None] & (channel < channels)[None, :]


@triton.jit
def load_vector(vector: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tl.load(vector + channel, mask=channel < channels, other=0.0)


@triton.jit
def store_vector(
    vector: tl.tensor, channel: tl.tensor, channels: tl.tensor, value: tl.tensor
) -> None:
    tl.store(vector + channel, value, mask=channel < channels)


@triton.jit
def _addresses(
    matrix: tl.tensor, stride: tl.tensor, row: tl.tensor, channel: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    # 64-bit: a buffer may pass 2^31 elements.
    return matrix + row.to(tl.int64)[:, None] * aligned(stride, ALIGN) + channel[None, :]


@triton.jit
def load_tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """In the matrix's own type, and zero where not `inside`."""
    return tl.load(_addresses(matrix, stride, row, channel, ALIGN), mask=inside, other=0)


@triton.jit
def load_transposed(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """`[channels, rows]`. Through `tl.trans`, Triton 3.6 may convert its layout twice."""
    address = matrix + row.to(tl.int64)[None, :] * aligned(stride, ALIGN) + channel[:, None]
    return tl.load(address, mask=inside, other=0)


@triton.jit
def load_for_gemm(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    identity: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """The `live` rows as `[channels, rows]`, widened, for arithmetic that feeds a GEMM.

    Triton 3.6 does not prefetch such a load if it has a second use. A product with `identity` is
    prefetched, and arrives in the accumulators' layout. It is exact only in 16 bits, and spreads
    a NaN or an infinity across its row, so it suits only a backward pass.
    """
    if matrix.dtype.element_ty.primitive_bitwidth == 16:
        inside = live[:, None] & (channel < channels)[None, :]
        tile = tl.trans(load_tile(matrix, stride, row, channel, inside, ALIGN))
        tile = operand(tile, matrix.dtype.element_ty, False)
        result = dot(identity, tile, tl.zeros(tile.shape, tl.float32))
    else:
        inside = (channel < channels)[:, None] & live[None, :]
        result = load_transposed(matrix, stride, row, channel, inside, ALIGN)
    return result


@triton.jit
def store_tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    value: tl.tensor,
    ALIGN: tl.constexpr,
) -> None:
    value = narrow(value, matrix.dtype.element_ty)
    tl.store(_addresses(matrix, stride, row, channel, ALIGN), value, mask=inside)


@triton.jit
def store_partials(
    partials: tl.tensor,
    split: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> None:
    """Leave a split's two results in `partials`, which is `[splits, 2, channels]`."""
    store_vector(partials + 2 * split * channels, channel, channels, first)
    store_vector(partials + (2 * split + 1) * channels, channel, channels, second)


@triton.jit
def load_partials(
    partials: tl.tensor,
    first_split: tl.tensor,
    rows: tl.tensor,
    rows_per_split: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each split's row count `[SPLITS, 1]` and two results, all zero past the last split."""
    split = first_split + tl.arange(0, SPLITS)[:, None]
    count = tl.minimum(tl.maximum(rows - split.to(tl.int64) * rows_per_split, 0), rows_per_split)
    inside = (count > 0) & ((channel >= 0) & (channel < channels))[None, :]
    address = partials + split * 2 * channels + channel[None, :]
    first = tl.load(address, mask=inside, other=0.0)
    second = tl.load(address + channels, mask=inside, other=0.0)
    return count.to(first.dtype), first, second


@triton.jit
def position_of(
    row: tl.tensor, H: tl.tensor, W: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The `(image, h, w)` of each row of a flattened `[images, H, W]`."""
    # Rows are below 2^31, and a GPU divides in software: unsigned 32 bits are the cheapest.
    row, H, W = row.to(tl.uint32), tl.cast(H, tl.uint32), tl.cast(W, tl.uint32)
    h = row // W
    return (h // H).to(tl.int32), (h % H).to(tl.int32), (row % W).to(tl.int32)


@triton.jit
def row_at(
    image: tl.tensor, h: tl.tensor, w: tl.tensor, H: tl.tensor, W: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The reverse of `position_of`, and whether that position lies in its image."""
    exists = (h >= 0) & (h < H) & (w >= 0) & (w < W)
    return (image.to(tl.int64) * H + h) * W + w, exists


@triton.jit
def taps_inside(row: tl.tensor, live: tl.tensor, H: tl.tensor, W: tl.tensor) -> tl.tensor:
    """For each `live` input of a 3x3, one bit per tap: whether the output that it feeds exists."""
    h, w = row // W % H, row % W
    across = tl.where(w < W - 1, 1, 0) + 2 + tl.where(w > 0, 4, 0)
    return tl.where(live, across * (tl.where(h < H - 1, 1, 0) + 8 + tl.where(h > 0, 64, 0)), 0)
