"""A bottleneck's 1x1 convolution as one wave of programs, each over a split of the rows.

That lets its epilogue take the batch stats of its output `z`. It also stands in for
`gemm_forward.py` where a tile is too large for programs to share an SM.
"""

import triton.language as tl
from torch import Tensor

from .access import aligned, load_tile, split_rows, store_partials, store_tile, within
from .arithmetic import dot, narrow, operand
from .batch_stats import add_stats, merge_stats
from .gemm_fusions import gemm_scalars, load_activated, store_activated
from .launch import Kernel, Launch, as_matrix, per_layout
from .operands import NormLike
from .tiles import Card, Splits, gemm_persistent_tile


@Kernel
def gemm_persistent_kernel(
    x: tl.tensor,
    x_stride: int,
    conv_weight: tl.tensor,
    conv_weight_stride: int,
    z: tl.tensor,
    z_stride: int,
    activated: tl.tensor,
    activated_stride: int,
    scale: tl.tensor,
    shift: tl.tensor,
    second_scale: tl.tensor,
    second_shift: tl.tensor,
    partials: tl.tensor,
    rows: int,
    channels: int,
    out_channels: int,
    rows_per_split: int,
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
    # Programs that read the same rows are neighbours, so that they meet in the cache.
    out_tiles = tl.cdiv(out_channels, TILE_OUT)
    split = tl.program_id(0) // out_tiles
    out_channel = tl.program_id(0) % out_tiles * TILE_OUT + tl.arange(0, TILE_OUT)
    channels, out_channels = aligned(channels, ALIGN), aligned(out_channels, OUT_ALIGN)

    first, stop = split_rows(split, rows_per_split, rows)
    length = tl.cast(stop - first, tl.int32)
    mean, squares = tl.zeros((TILE_OUT,), wide), tl.zeros((TILE_OUT,), wide)
    # As one flat loop, the next rows are already on their way during the last ones' epilogue.
    for start in tl.range(0, length, TILE_ROWS, flatten=True):
        local = start + tl.arange(0, TILE_ROWS)
        row = first + local
        # Transposed, a channel's rows lie in few threads, which makes the batch stats cheap.
        total = tl.zeros((TILE_OUT, TILE_ROWS), wide)
        for step in range(0, channels, TILE_CHANNELS):
            channel = step + tl.arange(0, TILE_CHANNELS)
            right = load_activated(
                x,
                x_stride,
                row,
                local < length,
                channel,
                channels,
                scale,
                shift,
                TF32,
                ALIGN,
                X_ALIGN,
            )
            used = within(out_channel, out_channels, channel, channels)
            weights = load_tile(conv_weight, conv_weight_stride, out_channel, channel, used, ALIGN)
            total = dot(operand(weights, dtype, TF32), tl.trans(right), total)

        total = narrow(total, dtype).to(wide)  # The stats are those of a stored `z`.
        inside = within(local, length, out_channel, out_channels)
        if z is not None:
            store_tile(z, z_stride, row, out_channel, inside, tl.trans(total), OUT_ALIGN)
        if activated is not None:
            store_activated(
                activated,
                activated_stride,
                row,
                out_channel,
                out_channels,
                inside,
                tl.trans(total),
                second_scale,
                second_shift,
                OUT_ALIGN,
            )
        if partials is not None:
            count = tl.minimum(length - start, TILE_ROWS)
            mean, squares = add_stats(mean, squares, start, total, count)

    if partials is not None:
        store_partials(partials, split, out_channel, out_channels, mean, squares)


@per_layout
def _launch(
    card: Card, x: Tensor, conv_weight: Tensor, z: Tensor | None, activated: Tensor | None
) -> tuple[Launch, Splits]:
    x, out_channels = as_matrix(x), conv_weight.shape[0]
    tile = gemm_persistent_tile(card, x, out_channels)
    out_tiles = tile.out_tiles(out_channels)
    splits = tile.splits_for_one_wave(card, x, out_tiles)
    scalars = gemm_scalars(card, x, conv_weight, z=z, activated=activated)
    scalars["rows_per_split"] = splits.rows_per_split
    grid = (splits.number * out_tiles, 1)
    launch = Launch(gemm_persistent_kernel, grid, tile, x.shape, **scalars)
    return launch, splits._replace(channels=out_channels)


def persistent_gemm(
    card: Card,
    x: Tensor,
    first: NormLike,
    conv_weight: Tensor,
    second: NormLike,
    z: Tensor | None,
    activated: Tensor | None,
    *,
    with_stats: bool = False,
) -> None:
    launch, splits = _launch(card, x, conv_weight, z, activated)
    partials = splits.partials(second.mean) if with_stats else None
    launch(
        x=x,
        conv_weight=conv_weight,
        z=z,
        activated=activated,
        scale=first.scale,
        shift=first.shift,
        second_scale=second.scale,
        second_shift=second.shift,
        partials=partials,
    )
    if partials is not None:
        merge_stats(second, partials, splits)


def bn_relu_gemm_stats(
    card: Card, x: Tensor, first: NormLike, conv_weight: Tensor, second: NormLike, z: Tensor | None
) -> None:
    """Fill `second`'s stats from `relu(first(x)) @ conv_weight.T`, and store that in any `z`."""
    persistent_gemm(card, x, first, conv_weight, second, z, None, with_stats=True)
