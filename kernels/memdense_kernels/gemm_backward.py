"""The backward pass of BN-ReLU-1x1, in one pass over the block's buffer.

A program owns some channels of `x` over one split of the rows. It runs two GEMMs on `dz`, the
finished gradient of the 1x1's output: wgrad, into a partial result, and dgrad, which goes back
through the ReLU into the norm's two sums and the buffer's gradient.
"""

import triton.language as tl
from torch import Tensor

from .access import (
    aligned,
    load_for_gemm,
    load_tile,
    load_vector,
    rounded_up,
    store_partials,
    store_tile,
    within,
)
from .arithmetic import dot, fma, identity_matrix, narrow, operand, relu, relu_backward
from .grad_sums import merge_sums
from .launch import Kernel, Launch, as_matrix, gemm_strides, per_layout, strides
from .operands import DeferredGradLike, NormGradsLike, NormLike
from .tiles import Card, Splits, gemm_backward_tile


@Kernel
def gemm_backward_kernel(
    dz: tl.tensor,
    dz_stride: int,
    x: tl.tensor,
    conv_weight: tl.tensor,
    conv_weight_stride: int,
    previous: tl.tensor,
    out: tl.tensor,
    x_stride: int,  # Of `previous` and `out` too.
    mean: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    partials: tl.tensor,
    wgrad_partials: tl.tensor,
    rows: int,
    channels: int,
    out_channels: int,
    rows_per_split: int,
    NAN_SHOWS: tl.constexpr,
    STAGES: tl.constexpr,
    DITHER: tl.constexpr,
    TF32: tl.constexpr,
    ALIGN: tl.constexpr,
    X_ALIGN: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x.dtype.element_ty
    wide: tl.constexpr = scale.dtype.element_ty
    # Programs that read the same rows of `dz` are neighbours, and meet in the cache.
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    split, out_channel = tl.program_id(1), tl.arange(0, TILE_OUT)
    channels, out_channels = aligned(channels, ALIGN), aligned(out_channels, OUT_ALIGN)
    mean = load_vector(mean, channel, channels)
    scale = load_vector(scale, channel, channels)
    shift = load_vector(shift, channel, channels)
    used = within(out_channel, out_channels, channel, channels)
    weights = load_tile(conv_weight, conv_weight_stride, out_channel, channel, used, ALIGN)
    weights, identity = operand(weights, dtype, TF32), identity_matrix(TILE_CHANNELS, dtype)

    # The extra channels' weights and scale are zero, so their gradient is stored back as it was.
    reach = rounded_up(channels, X_ALIGN)
    stop = tl.minimum((split + 1) * rows_per_split, rows)
    # Transposed, both GEMMs take `dz` from one copy in shared memory, and a channel's sums stay
    # within a few threads.
    wgrad = tl.zeros((TILE_CHANNELS, TILE_OUT), wide)
    total, centred_total = tl.zeros_like(scale), tl.zeros_like(scale)
    # `num_stages` on the loop also prefetches `previous`, which feeds no GEMM.
    for start in tl.range(split * rows_per_split, stop, TILE_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, TILE_ROWS)
        inside = within(row, stop, channel, reach)
        # Outside the matrix `dz` is zero, so nothing from there reaches wgrad or the sums.
        present = within(row, stop, out_channel, out_channels)
        grad = operand(load_tile(dz, dz_stride, row, out_channel, present, OUT_ALIGN), dtype, TF32)
        tile = load_for_gemm(x, x_stride, row, row < stop, channel, reach, identity, X_ALIGN)
        normed = fma(tile, scale[:, None], shift[:, None])
        if wgrad_partials is not None:
            wgrad = dot(operand(relu(normed), dtype, TF32), grad, wgrad)
        dgrad = dot(tl.trans(weights), tl.trans(grad), tl.zeros_like(normed))
        if NAN_SHOWS:  # Or the NaN that an infinity spreads would open closed ReLUs unnoticed.
            dgrad = tl.where(normed == normed, dgrad, normed)
        masked_grad = relu_backward(dgrad, normed)
        total += tl.sum(masked_grad, 1)
        centred_total += tl.sum(masked_grad * (tile - mean[:, None]), 1)
        # Rounded first, as the plain model's is, which halves the bytes to transpose.
        step = tl.trans(narrow(masked_grad * (scale * DITHER)[:, None], dtype))
        stored = load_tile(previous, x_stride, row, channel, inside, X_ALIGN)
        store_tile(out, x_stride, row, channel, inside, step.to(wide) + stored.to(wide), X_ALIGN)

    store_partials(partials, split, channel, channels, total, centred_total)
    if wgrad_partials is not None:
        partial_row = split * out_channels + out_channel
        store_tile(wgrad_partials, channels, partial_row, channel, used, tl.trans(wgrad), ALIGN)


@per_layout
def has_gemm_backward(card: Card, x: Tensor, out_channels: int) -> bool:
    """Whether `bn_relu_gemm_backward` has a tile for these."""
    return gemm_backward_tile(card, as_matrix(x), out_channels) is not None


@per_layout
def _launch(
    card: Card,
    dz: Tensor,
    x: Tensor,
    conv_weight: Tensor,
    out: Tensor,
    dither: float,
    in_eval: bool,
) -> tuple[Launch, Splits]:
    x, out_channels = as_matrix(x), conv_weight.shape[0]
    tile = gemm_backward_tile(card, x, out_channels)
    assert tile and as_matrix(out).stride() == x.stride()
    channel_tiles = tile.channel_tiles(x)
    splits = tile.splits_for_one_wave(card, x, channel_tiles)
    launch = Launch(
        gemm_backward_kernel,
        (channel_tiles, splits.number),
        tile,
        x.shape,
        out_channels=out_channels,
        rows_per_split=splits.rows_per_split,
        NAN_SHOWS=in_eval and x.element_size() == 2,  # Batch stats would be NaN themselves.
        DITHER=dither,
        TF32=card.tf32,
        **strides("OUT_ALIGN", dz=dz),
        **gemm_strides(x, conv_weight),
    )
    return launch, splits


def bn_relu_gemm_backward(
    card: Card,
    dz: Tensor,
    x: Tensor,
    norm: NormLike,
    norm_grads: NormGradsLike,
    conv_weight: Tensor,
    *,
    deferred: DeferredGradLike,
    wgrad: Tensor | None,
) -> None:
    """Take `dz` back through `relu(norm(x)) @ conv_weight.T`, where `has_gemm_backward`.

    This adds to `norm_grads` and to `deferred`, whose values lie as `x` does, and fills `wgrad`.
    """
    out = deferred.values
    launch, splits = _launch(
        card, dz, x, conv_weight, out, deferred.dither, not norm.use_batch_stats
    )
    partials = splits.partials(norm.mean)
    wgrad_partials = None if wgrad is None else norm.mean.new_empty(splits.number, wgrad.numel())
    launch(
        dz=dz,
        x=x,
        conv_weight=conv_weight,
        previous=out,
        out=out,
        mean=norm.mean,
        scale=norm.scale,
        shift=norm.shift,
        partials=partials,
        wgrad_partials=wgrad_partials,
    )
    merge_sums(partials, splits, norm, norm_grads, deferred, wgrad_partials, wgrad)
