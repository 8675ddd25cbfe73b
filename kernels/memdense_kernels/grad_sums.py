"""Summing the partial results of a backward kernel's splits, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from .access import load_partials, load_vector, store_partials, store_vector, tile_indices
from .arithmetic import bn_correction
from .launch import Kernel, Launch, per_layout
from .operands import DeferredGradLike, NormGradsLike, NormLike
from .tiles import MERGE_TILE, Splits, ceil_div

_WGRAD_SPLITS = tl.constexpr(16)
_WGRAD_ELEMENTS = tl.constexpr(256)


@triton.jit
def _add_to(vector: tl.tensor, channel: tl.tensor, channels: tl.tensor, value: tl.tensor) -> None:
    store_vector(vector, channel, channels, load_vector(vector, channel, channels) + value)


@triton.jit
def _sum_wgrad_splits(
    partials: tl.tensor, out: tl.tensor, chunk: tl.tensor, splits: tl.tensor, size: tl.tensor
) -> None:
    """Sum one chunk of `partials`, which is `[splits, size]`, along its first axis."""
    element = chunk * _WGRAD_ELEMENTS + tl.arange(0, _WGRAD_ELEMENTS)
    total = tl.zeros((_WGRAD_SPLITS, _WGRAD_ELEMENTS), out.dtype.element_ty)
    for start in range(0, splits, _WGRAD_SPLITS):
        split = start + tl.arange(0, _WGRAD_SPLITS)[:, None]
        inside = (split < splits) & (element < size)[None, :]
        total += tl.load(partials + split * size + element[None, :], mask=inside, other=0.0)
    store_vector(out, element, size, tl.sum(total, 0))


@Kernel
def merge_sums_kernel(
    partials: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    scale: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    offset: tl.tensor,
    slope: tl.tensor,
    correction: tl.tensor,
    wgrad_partials: tl.tensor,
    wgrad: tl.tensor,
    wgrad_size: int,
    rows: int,
    channels: int,
    rows_per_split: int,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """The first programs take a few channels each. Any more take a chunk of `wgrad` each."""
    chunk = tl.program_id(0) - tl.cdiv(channels, TILE_CHANNELS)
    if chunk < 0:
        channel = tile_indices(0, TILE_CHANNELS)
        _, totals, centred_totals = load_partials(
            partials, 0, rows, rows_per_split, channel, channels, TILE_ROWS
        )
        channel_invstd = load_vector(invstd, channel, channels)
        weight_sum, bias_sum = tl.sum(centred_totals, 0) * channel_invstd, tl.sum(totals, 0)
        _add_to(grad_weight, channel, channels, weight_sum)
        _add_to(grad_bias, channel, channels, bias_sum)
        channel_mean = load_vector(mean, channel, channels)
        channel_scale = load_vector(scale, channel, channels)
        new_offset, new_slope = bn_correction(
            channel_mean, channel_invstd, channel_scale, weight_sum, bias_sum
        )
        if offset is not None:
            _add_to(offset, channel, channels, new_offset)
            _add_to(slope, channel, channels, new_slope)
        if correction is not None:
            store_partials(correction, 0, channel, channels, new_offset, new_slope)
    elif wgrad is not None:
        splits = (rows - 1) // rows_per_split + 1  # `tl.cdiv` would overflow near 2^31 rows.
        _sum_wgrad_splits(wgrad_partials, wgrad, chunk, splits, wgrad_size)


@per_layout
def _launch(splits: Splits, wgrad_size: int) -> Launch:
    programs = ceil_div(splits.channels, MERGE_TILE.channels)
    return Launch(
        merge_sums_kernel,
        (programs + ceil_div(wgrad_size, _WGRAD_ELEMENTS.value), 1),
        MERGE_TILE,
        (splits.rows, splits.channels),
        rows_per_split=splits.rows_per_split,
        wgrad_size=wgrad_size,
    )


def merge_sums(
    partials: Tensor,
    splits: Splits,
    norm: NormLike,
    norm_grads: NormGradsLike,
    deferred: DeferredGradLike | None,
    wgrad_partials: Tensor | None = None,
    wgrad: Tensor | None = None,
    correction: Tensor | None = None,
) -> None:
    """Add to `norm_grads` and to the correction in `deferred`, and fill `wgrad`.

    For each split, `partials` holds the sums of `d` and of `d * (x - mean)`, where `x` is the
    norm's input and `d` the gradient of its output.
    """
    corrected = deferred if norm.use_batch_stats else None
    _launch(splits, 0 if wgrad is None else wgrad.numel())(
        partials=partials,
        mean=norm.mean,
        invstd=norm.invstd,
        scale=norm.scale,
        grad_weight=norm_grads.weight,
        grad_bias=norm_grads.bias,
        offset=corrected.offset if corrected else None,
        slope=corrected.slope if corrected else None,
        correction=correction,
        wgrad_partials=wgrad_partials,
        wgrad=wgrad,
    )


def merge_into_correction(
    partials: Tensor,
    splits: Splits,
    norm: NormLike,
    norm_grads: NormGradsLike,
    wgrad_partials: Tensor | None = None,
    wgrad: Tensor | None = None,
) -> Tensor | None:
    """`merge_sums` for a norm that alone reads its input.

    Returns `offset` and `slope` as `[2, channels]`, or None in eval mode.
    """
    correction = partials.new_empty(2, splits.channels) if norm.use_batch_stats else None
    merge_sums(partials, splits, norm, norm_grads, None, wgrad_partials, wgrad, correction)
    return correction
