"""The first half of the backward pass of BN-ReLU-3x3: wgrad, and the norm's two sums.

The sums need dgrad, which is computed here and not stored. `conv_dgrad.py` computes it again, and
finishes it with the sums. That costs arithmetic, and spares storing the ReLU's output and its
gradient. `z`, the norm's input, and `grad` are contiguous, and the conv weight is
`[out_channels, 3, 3, channels]` in memory.
"""

import triton.language as tl
from torch import Tensor

from .access import load_for_gemm, load_tile, load_vector, store_partials, taps_inside, within
from .arithmetic import dot, fma, identity_matrix, operand, relu, relu_backward
from .grad_sums import merge_into_correction
from .launch import Kernel, Launch, as_matrix, conv_scalars, per_layout
from .operands import NormGradsLike, NormLike
from .tiles import Card, Splits, conv_wgrad_tile


@Kernel
def conv_wgrad_kernel(
    grad: tl.tensor,
    z: tl.tensor,
    conv_weight: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    partials: tl.tensor,
    wgrad_partials: tl.tensor,
    rows: int,
    H: int,
    W: int,
    rows_per_split: int,
    CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    """A tile's sides are powers of two, so eight taps lie side by side, and the ninth apart."""
    dtype: tl.constexpr = z.dtype.element_ty
    wide: tl.constexpr = scale.dtype.element_ty
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    split, column = tl.program_id(1), tl.arange(0, 8 * TILE_OUT)
    tap, out8, out1 = column // TILE_OUT, column % TILE_OUT, tl.arange(0, TILE_OUT)
    at8 = (out8 * 9 + tap)[None, :] * CHANNELS + channel[:, None]
    at1 = (out1 * 9 + 8)[None, :] * CHANNELS + channel[:, None]
    used8 = within(channel, CHANNELS, out8, OUT_CHANNELS)
    used1 = within(channel, CHANNELS, out1, OUT_CHANNELS)
    weights8 = operand(tl.load(conv_weight + at8, mask=used8, other=0), dtype, False)
    weights1 = operand(tl.load(conv_weight + at1, mask=used1, other=0), dtype, False)
    mean = load_vector(mean, channel, CHANNELS)
    scale = load_vector(scale, channel, CHANNELS)
    shift = load_vector(shift, channel, CHANNELS)
    identity = identity_matrix(TILE_CHANNELS, dtype)

    # Results are `[channels, ...]`, in which a channel's sums stay within a few threads.
    wgrad8 = tl.zeros((TILE_CHANNELS, 8 * TILE_OUT), wide)
    wgrad1 = tl.zeros((TILE_CHANNELS, TILE_OUT), wide)
    total, centred_total = tl.zeros_like(scale), tl.zeros_like(scale)
    stop = tl.minimum((split + 1) * rows_per_split, rows)
    for start in tl.range(split * rows_per_split, stop, TILE_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, TILE_ROWS)
        feeds, own = taps_inside(row, row < stop, H, W), row.to(tl.int64) * OUT_CHANNELS
        reach8 = out8 - ((tap // 3 - 1) * W + tap % 3 - 1) * OUT_CHANNELS
        present8 = ((feeds[:, None] >> tap[None, :]) & 1 != 0) & (out8 < OUT_CHANNELS)[None, :]
        grad8 = tl.load(grad + own[:, None] + reach8[None, :], mask=present8, other=0)
        present1 = (feeds >= 256)[:, None] & (out1 < OUT_CHANNELS)[None, :]
        grad1 = load_tile(grad, OUT_CHANNELS, row.to(tl.int64) - W - 1, out1, present1, 1)
        grad8, grad1 = operand(grad8, dtype, False), operand(grad1, dtype, False)

        tile = load_for_gemm(z, CHANNELS, row, row < stop, channel, CHANNELS, identity, 1)
        normed = fma(tile, scale[:, None], shift[:, None])
        if wgrad_partials is not None:
            activated = operand(relu(normed), dtype, False)
            wgrad8, wgrad1 = dot(activated, grad8, wgrad8), dot(activated, grad1, wgrad1)
        dgrad = dot(weights8, tl.trans(grad8), tl.zeros_like(normed))
        masked_grad = relu_backward(dot(weights1, tl.trans(grad1), dgrad), normed)
        total += tl.sum(masked_grad, 1)
        centred_total += tl.sum(masked_grad * (tile - mean[:, None]), 1)

    store_partials(partials, split, channel, CHANNELS, total, centred_total)
    if wgrad_partials is not None:
        own_partials = wgrad_partials + split * (OUT_CHANNELS * 9 * CHANNELS)
        tl.store(own_partials + at8, wgrad8, mask=used8)
        tl.store(own_partials + at1, wgrad1, mask=used1)


@per_layout
def has_conv_backward(card: Card, grad: Tensor, conv_weight: Tensor) -> bool:
    """Whether `bn_relu_conv_wgrad` and `bn_relu_conv_dgrad` take these."""
    return conv_wgrad_tile(card, grad, conv_weight) is not None


@per_layout
def _launch(card: Card, z: Tensor, conv_weight: Tensor) -> tuple[Launch, Splits]:
    tile, matrix = conv_wgrad_tile(card, z, conv_weight), as_matrix(z)
    assert tile
    channel_tiles = tile.channel_tiles(matrix)
    splits = tile.splits_for_one_wave(card, matrix, channel_tiles)
    scalars = conv_scalars(z.shape, conv_weight) | {"rows_per_split": splits.rows_per_split}
    grid = (channel_tiles, splits.number)
    return Launch(conv_wgrad_kernel, grid, tile, matrix.shape, **scalars), splits


def bn_relu_conv_wgrad(
    card: Card,
    grad: Tensor,
    z: Tensor,
    norm: NormLike,
    norm_grads: NormGradsLike,
    conv_weight: Tensor,
    wgrad: Tensor | None,
) -> Tensor | None:
    """Add to `norm_grads`, fill `wgrad` in the conv weight's layout, and return the correction."""
    launch, splits = _launch(card, z, conv_weight)
    partials = splits.partials(norm.mean)
    wgrad_partials = None if wgrad is None else norm.mean.new_empty(splits.number, wgrad.numel())
    launch(
        grad=grad,
        z=z,
        conv_weight=conv_weight,
        mean=norm.mean,
        scale=norm.scale,
        shift=norm.shift,
        partials=partials,
        wgrad_partials=wgrad_partials,
    )
    return merge_into_correction(partials, splits, norm, norm_grads, wgrad_partials, wgrad)
