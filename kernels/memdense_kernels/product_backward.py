"""The backward pass of BN-ReLU-1x1-BN-ReLU, in one pass over the block's buffer.

A program owns some channels of `x` over a span of rows. It rebuilds the gradient of `z` as it
loads it, and yields its share of the filters' gradient, the first norm's two sums, and the update
of the buffer's gradient.
"""

import triton.language as tl
from torch import Tensor

from .access import (
    aligned,
    load_tile,
    load_transposed,
    load_vector,
    part_rows,
    store_part,
    store_tile,
    within,
)
from .arithmetic import affine, dot, fma, operand, relu, through_relu
from .launch import kernel, launch, matrices
from .operands import Norm, NormGrads, Pending
from .sums import load_own_correction, merge_sums, own_correction
from .tiles import Card, product_backward_tile


@kernel
def product_backward_kernel(
    grad: tl.tensor,
    grad_stride: int,
    z: tl.tensor,
    z_stride: int,
    x: tl.tensor,
    x_stride: int,
    filters: tl.tensor,
    filters_stride: int,
    earlier: tl.tensor,
    earlier_stride: int,
    out: tl.tensor,
    out_stride: int,
    mean: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    second_mean: tl.tensor,
    second_inverse_std: tl.tensor,
    second_scale: tl.tensor,
    second_shift: tl.tensor,
    second_grad_weight: tl.tensor,
    second_grad_bias: tl.tensor,
    partials: tl.tensor,
    filter_partials: tl.tensor,
    rows: int,
    channels: int,
    width: int,
    span: int,
    STAGES: tl.constexpr,
    DITHER: tl.constexpr,
    TF32: tl.constexpr,
    ALIGN: tl.constexpr,
    WIDTH_ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x.dtype.element_ty
    wide: tl.constexpr = scale.dtype.element_ty
    # Programs that read the same rows of `grad` and `z` are neighbours, and meet in the cache.
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    part = tl.program_id(1)
    output = tl.arange(0, TILE_WIDTH)
    channels, width = aligned(channels, ALIGN), aligned(width, WIDTH_ALIGN)
    mean = load_vector(mean, channel, channels)
    scale = load_vector(scale, channel, channels)
    shift = load_vector(shift, channel, channels)
    second_scale = load_vector(second_scale, output, width)
    second_shift = load_vector(second_shift, output, width)
    offset, slope = load_own_correction(
        second_mean,
        second_inverse_std,
        second_scale,
        second_grad_weight,
        second_grad_bias,
        output,
        width,
        rows,
    )
    used = within(output, width, channel, channels)
    weights = operand(load_tile(filters, filters_stride, output, channel, used, ALIGN), dtype, TF32)

    first, stop = part_rows(part, span, rows)
    filter_total = tl.zeros((TILE_CHANNELS, TILE_WIDTH), wide)
    total, centred_total = tl.zeros_like(scale), tl.zeros_like(scale)
    # Given here, the stages also prefetch `earlier`, which feeds no product.
    for start in tl.range(first, stop, TILE_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, TILE_ROWS)
        # First, since Triton 3.6 does not prefetch it.
        tile = load_transposed(x, x_stride, row, stop, channel, channels, ALIGN)
        present = within(row, stop, output, width)
        middle = load_tile(z, z_stride, row, output, present, WIDTH_ALIGN)
        incoming = load_tile(grad, grad_stride, row, output, present, WIDTH_ALIGN)
        direct = through_relu(incoming, affine(middle, second_scale, second_shift))
        middle_grad = direct * second_scale[None, :]
        if second_grad_weight is not None:
            middle_grad -= affine(middle, slope, offset)
        # The correction is not zero outside the matrix. This mask covers all the sums below.
        middle_grad = operand(tl.where(present, middle_grad, 0.0), dtype, TF32)

        inside = within(row, stop, channel, channels)
        # Transposed, both products take `middle_grad` from one copy in shared memory, and a
        # channel's sums stay within a few threads.
        tile = tile.to(wide)
        normed = fma(tile, scale[:, None], shift[:, None])
        if filter_partials is not None:
            filter_total = dot(operand(relu(normed), dtype, TF32), middle_grad, filter_total)
        active_grad = dot(tl.trans(weights), tl.trans(middle_grad), tl.zeros_like(normed))
        passed = through_relu(active_grad, normed)
        total += tl.sum(passed, 1)
        centred_total += tl.sum(passed * (tile - mean[:, None]), 1)
        stored = load_tile(earlier, earlier_stride, row, channel, inside, ALIGN).to(wide)
        result = stored + tl.trans(passed * (scale * DITHER)[:, None])
        store_tile(out, out_stride, row, channel, inside, result, ALIGN)

    store_part(partials, part, channel, channels, total, centred_total)
    if filter_partials is not None:
        line = part * width + output
        store_tile(filter_partials, channels, line, channel, used, tl.trans(filter_total), ALIGN)


def norm_relu_product_backward(
    card: Card,
    grad: Tensor,
    z: Tensor,
    second: tuple[Norm, NormGrads],
    x: Tensor,
    first: tuple[Norm, NormGrads],
    filters: Tensor,
    *,
    pending: Pending,
    filter_grad: Tensor | None,
) -> None:
    """Take `grad`, the gradient of `relu(second(z))`, back through `norm_relu_product`.

    There must be a `product_backward_tile`, and the second norm's gradients must be complete.
    This adds to the first's and to `pending`, and fills `filter_grad`.
    """
    norm, norm_grads = first
    width, channels = filters.shape
    tile = product_backward_tile(card, x, width)
    assert tile
    columns = tile.columns(x)
    parts, span = tile.parts_of_a_wave(card, x, columns)
    partials = norm.mean.new_empty(parts, 2, channels)
    filter_partials = None if filter_grad is None else norm.mean.new_empty(parts, width, channels)
    launch(
        product_backward_kernel,
        (columns, parts),
        tile,
        x,
        **matrices(width, "WIDTH_ALIGN", grad=grad, z=z),
        **matrices(x.shape[1], x=x, filters=filters, earlier=pending.values, out=pending.values),
        mean=norm.mean,
        scale=norm.scale,
        shift=norm.shift,
        **own_correction(*second, prefix="second_"),
        partials=partials,
        filter_partials=filter_partials,
        width=width,
        span=span,
        STAGES=tile.stages,
        DITHER=pending.dither,
        TF32=card.tf32,
    )
    merge_sums(partials, span, x, norm, norm_grads, pending, filter_partials, filter_grad)
