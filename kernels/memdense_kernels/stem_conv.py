"""The stem's convolution of a folded image, and its wgrad: 4x4 with stride 1 and no padding.

`x` is `[images, H + 3, W + 3, channels]`, the conv weight `[out_channels, 4, 4, channels]`, and `y`
`[images, H, W, out_channels]`, all contiguous. A program holds whole windows, so one GEMM step
covers a tile of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import load_tile, load_transposed, store_partials, store_tile, within
from .arithmetic import dot, narrow, operand
from .batch_stats import add_stats, merge_stats
from .launch import Kernel, Launch, as_matrix, per_layout
from .operands import NormLike
from .tiles import Card, Splits, stem_tile

_SIDE = tl.constexpr(4)


@triton.jit
def _load_windows(
    x: tl.tensor, row: tl.tensor, live: tl.tensor, H: tl.tensor, W: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """The `SIZE` inputs of each of the output's `live` rows, as `dot` takes them."""
    CHANNELS: tl.constexpr = SIZE // (_SIDE * _SIDE)
    column, line, x_width = tl.arange(0, SIZE), row // W, W + (_SIDE - 1)
    reach = column // (_SIDE * CHANNELS) * x_width * CHANNELS + column % (_SIDE * CHANNELS)
    corner = (line + line // H * (_SIDE - 1)).to(tl.int64) * x_width + row % W
    windows = tl.load(x + (corner * CHANNELS)[:, None] + reach[None, :], live[:, None], other=0)
    return operand(windows, x.dtype.element_ty, False)


@Kernel
def stem_forward_kernel(
    x: tl.tensor,
    conv_weight: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    rows: int,
    H: int,
    W: int,
    rows_per_split: int,
    OUT_CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x.dtype.element_ty
    wide: tl.constexpr = tl.float64 if dtype == tl.float64 else tl.float32
    out_channel = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    column, used = tl.arange(0, TILE_CHANNELS), (out_channel < OUT_CHANNELS)[:, None]
    weights = load_tile(conv_weight, TILE_CHANNELS, out_channel, column, used, 1)
    weights = operand(weights, dtype, False)

    mean, squares = tl.zeros((TILE_OUT,), wide), tl.zeros((TILE_OUT,), wide)
    first = tl.program_id(1) * rows_per_split
    stop = tl.minimum(first + rows_per_split, rows)
    for start in tl.range(first, stop, TILE_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, TILE_ROWS)
        windows = _load_windows(x, row, row < stop, H, W, TILE_CHANNELS)
        # Transposed, a channel's rows lie in few threads, which makes the batch stats cheap.
        total = dot(weights, tl.trans(windows), tl.zeros((TILE_OUT, TILE_ROWS), wide))
        result, inside = narrow(total, dtype), within(row, stop, out_channel, OUT_CHANNELS)
        store_tile(y, OUT_CHANNELS, row, out_channel, inside, tl.trans(result), 1)
        if partials is not None:
            count = tl.minimum(stop - start, TILE_ROWS)
            mean, squares = add_stats(mean, squares, start - first, result.to(wide), count)
    if partials is not None:
        store_partials(partials, tl.program_id(1), out_channel, OUT_CHANNELS, mean, squares)


@Kernel
def stem_wgrad_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    partials: tl.tensor,
    rows: int,
    H: int,
    W: int,
    rows_per_split: int,
    OUT_CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    out_channel = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    total = tl.zeros((TILE_OUT, TILE_CHANNELS), partials.dtype.element_ty)
    first = tl.program_id(1) * rows_per_split
    stop = tl.minimum(first + rows_per_split, rows)
    for start in tl.range(first, stop, TILE_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, TILE_ROWS)
        windows = _load_windows(x, row, row < stop, H, W, TILE_CHANNELS)
        inside = within(out_channel, OUT_CHANNELS, row, stop)
        incoming = load_transposed(grad, OUT_CHANNELS, row, out_channel, inside, 1)
        total = dot(operand(incoming, x.dtype.element_ty, False), windows, total)
    partial_row, column = tl.program_id(1) * OUT_CHANNELS + out_channel, tl.arange(0, TILE_CHANNELS)
    used = (out_channel < OUT_CHANNELS)[:, None]
    store_tile(partials, TILE_CHANNELS, partial_row, column, used, total, 1)


@per_layout
def _launch(kernel: Kernel, card: Card, channels: int, y: Tensor) -> tuple[Launch, Splits]:
    _, H, W, out_channels = y.shape
    tile, y = stem_tile(card, _SIDE.value**2 * channels, out_channels), as_matrix(y)
    out_tiles = tile.out_tiles(out_channels)
    splits = tile.splits_for_one_wave(card, y, out_tiles)
    scalars = {"H": H, "W": W, "rows_per_split": splits.rows_per_split}
    grid = (out_tiles, splits.number)
    return Launch(kernel, grid, tile, y.shape, OUT_CHANNELS=out_channels, **scalars), splits


def stem_conv(card: Card, x: Tensor, conv_weight: Tensor, y: Tensor, norm: NormLike | None) -> None:
    """Fill `y`, and from it the stats of any `norm`."""
    launch, splits = _launch(stem_forward_kernel, card, x.shape[-1], y)
    partials = splits.partials(norm.mean) if norm else None
    launch(x=x, conv_weight=conv_weight, y=y, partials=partials)
    if norm and partials is not None:
        merge_stats(norm, partials, splits)


def stem_wgrad(card: Card, x: Tensor, grad: Tensor, wgrad: Tensor) -> None:
    """Fill `wgrad`, which is float32 or wider, from `grad`, the gradient of `y`."""
    launch, splits = _launch(stem_wgrad_kernel, card, x.shape[-1], grad)
    partials = wgrad.new_empty(splits.number, *wgrad.shape)
    launch(x=x, grad=grad, partials=partials)
    torch.sum(partials, 0, out=wgrad)
