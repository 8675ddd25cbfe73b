"""A bottleneck's 1x1 convolution, `z = relu(first(x)) @ filters.T`, on tensor cores.

The first norm and its ReLU are applied as `x` is loaded. While `z` is still in registers, it can
be measured for the second norm, or taken through that norm and its ReLU.
"""

import triton
import triton.language as tl
from torch import Tensor

from .access import aligned, load_tile, load_vector, part_rows, store_part, store_tile, within
from .arithmetic import affine, dot, narrow, operand, relu
from .launch import kernel, launch, matrices
from .moments import fit_norm_to_partials
from .operands import Norm
from .tiles import Card, ceil_div, product_tile


@triton.jit
def _add_moments(
    mean: tl.tensor, squares: tl.tensor, seen: tl.tensor, tile: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Chan's formula for the first `count` rows of `tile`, which is `[width, rows]`.

    `mean` and `squares`, the sum of squared distances from it, are those of `seen` rows.
    """
    valid = (tl.arange(0, tile.shape[1]) < count)[None, :]
    seen, count = tl.cast(seen, tile.dtype), tl.cast(count, tile.dtype)
    tile_mean = tl.sum(tl.where(valid, tile, 0.0), 1) / count
    distance = tl.where(valid, tile - tile_mean[:, None], 0.0)
    step, share = tile_mean - mean, count / (seen + count)
    squares += tl.sum(distance * distance, 1) + step * step * (seen * share)
    return mean + step * share, squares


@kernel
def product_kernel(
    x: tl.tensor,
    x_stride: int,
    filters: tl.tensor,
    filters_stride: int,
    z: tl.tensor,
    z_stride: int,
    active: tl.tensor,
    active_stride: int,
    scale: tl.tensor,
    shift: tl.tensor,
    second_scale: tl.tensor,
    second_shift: tl.tensor,
    partials: tl.tensor,
    rows: int,
    channels: int,
    width: int,
    span: int,
    TF32: tl.constexpr,
    ALIGN: tl.constexpr,
    WIDTH_ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x.dtype.element_ty
    wide: tl.constexpr = scale.dtype.element_ty
    # Programs that read the same rows are neighbours, so that they meet in the cache.
    columns = tl.cdiv(width, TILE_WIDTH)
    part = tl.program_id(0) // columns
    output = tl.program_id(0) % columns * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    channels, width = aligned(channels, ALIGN), aligned(width, WIDTH_ALIGN)

    first, stop = part_rows(part, span, rows)
    length = tl.cast(stop - first, tl.int32)
    mean, squares = tl.zeros((TILE_WIDTH,), wide), tl.zeros((TILE_WIDTH,), wide)
    # As one flat loop, the next rows are already on their way during the last ones' epilogue.
    for start in tl.range(0, length, TILE_ROWS, flatten=True):
        local = start + tl.arange(0, TILE_ROWS)
        row = first + local
        # Transposed, a channel's rows lie in few threads, which makes the moments cheap.
        total = tl.zeros((TILE_WIDTH, TILE_ROWS), wide)
        for step in range(0, channels, TILE_CHANNELS):
            channel = step + tl.arange(0, TILE_CHANNELS)
            # Past the last channel both vectors are zero, and so is the ReLU's output.
            gain = load_vector(scale, channel, channels)
            level = load_vector(shift, channel, channels)
            present = within(local, length, channel, channels)
            tile = load_tile(x, x_stride, row, channel, present, ALIGN)
            used = within(output, width, channel, channels)
            weights = load_tile(filters, filters_stride, output, channel, used, ALIGN)
            right = tl.trans(operand(relu(affine(tile, gain, level)), dtype, TF32))
            total = dot(operand(weights, dtype, TF32), right, total)

        # All that follows sees `z` as it is stored, whether or not it is stored this time.
        total = narrow(total, dtype).to(wide)
        inside = within(local, length, output, width)
        if z is not None:
            store_tile(z, z_stride, row, output, inside, tl.trans(total), WIDTH_ALIGN)
        if active is not None:
            second_gain = load_vector(second_scale, output, width)
            normed = affine(tl.trans(total), second_gain, load_vector(second_shift, output, width))
            store_tile(active, active_stride, row, output, inside, relu(normed), WIDTH_ALIGN)
        if partials is not None:
            count = tl.minimum(length - start, TILE_ROWS)
            mean, squares = _add_moments(mean, squares, start, total, count)

    if partials is not None:
        store_part(partials, part, output, width, mean, squares)


def norm_relu_product(
    card: Card,
    x: Tensor,
    first: Norm,
    filters: Tensor,
    second: Norm,
    *,
    z: Tensor | None = None,
    active: Tensor | None = None,
) -> None:
    """Fill `z` if it is given. Then fill `active` with `relu(second(z))`, or else fit `second`.

    `filters` is `[width, channels]`. The same operands always give the same `z`, bit for bit.
    """
    width = filters.shape[0]
    tile = product_tile(card, x, width)
    assert tile.width
    columns = ceil_div(width, tile.width)
    parts, span = tile.parts_of_a_wave(card, x, columns)
    partials = second.mean.new_empty(parts, 2, width) if active is None else None
    launch(
        product_kernel,
        (parts * columns,),
        tile,
        x,
        **matrices(x.shape[1], x=x, filters=filters),
        **matrices(width, "WIDTH_ALIGN", z=z, active=active),
        scale=first.scale,
        shift=first.shift,
        second_scale=second.scale,
        second_shift=second.shift,
        partials=partials,
        width=width,
        span=span,
        TF32=card.tf32,
    )
    if partials is not None:
        fit_norm_to_partials(second, second.mean.expand(x.shape[0], -1), partials, span)
