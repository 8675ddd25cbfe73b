"""How a matrix is divided among programs.

Tiles come from fixed tables. Autotuning would compile once per channel count, and would have to
clone the buffers that the kernels update in place.
"""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

# A reduction that loops over its rows leaves at most this many partial results per channel.
MAX_SPLITS = 512
# Enough programs to fill the largest GPU several times over.
_REDUCTION_PROGRAMS = 1024
REGISTERS_PER_SM = 2**16
# Kernels that are short of registers count rows in 32 bits, and need room to step past the last.
MOST_INT32_ROWS = 2**30


class Card(NamedTuple):
    """What the GEMMs need to know of a GPU."""

    capability: int  # 90 for sm_90.
    num_sms: int
    tf32: bool = True  # Whether float32 operands are rounded as tensor cores need them.
    slow_mma: bool = False  # Whether its tensor cores are far slower than others of its kind.

    @property
    def large_smem(self) -> bool:
        """sm_90 and sm_100 multiply from shared memory, and have over twice as much as sm_86."""
        return self.capability // 10 in (9, 10)

    def convolves(self, dtype: torch.dtype) -> bool:
        """Whether the kernels made for 16 bits take `dtype`. The interpreter takes any."""
        return dtype.itemsize == 2 or not self.tf32


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Splits(NamedTuple):
    """How a reduction divides a `[rows, channels]` matrix."""

    number: int
    rows_per_split: int
    rows: int
    channels: int

    def partials(self, like: Tensor) -> Tensor:
        """Room for two results for each split and channel."""
        return like.new_empty(self.number, 2, self.channels)


class Tile(NamedTuple):
    rows: int
    channels: int
    out_channels: int | None = None  # A GEMM's output channels.
    warps: int = 8
    stages: int = 3  # Of the pipeline that feeds a GEMM.
    programs_per_sm: int = 1  # How many of a GEMM's programs are resident at once.
    registers: int | None = None  # A thread's limit, for a kernel other than a GEMM.

    @property
    def most_registers(self) -> int | None:
        """Of a thread. Left to choose, the assembler may spill to fit another program."""
        if self.registers or not self.out_channels:
            return self.registers
        return min(REGISTERS_PER_SM // (32 * self.warps * self.programs_per_sm) // 8 * 8, 255)

    def grid(self, x: Tensor) -> tuple[int, int]:
        """One program for each tile of `x`."""
        return ceil_div(x.shape[0], self.rows), self.channel_tiles(x)

    def channel_tiles(self, x: Tensor) -> int:
        return ceil_div(x.shape[1], self.channels)

    def out_tiles(self, out_channels: int) -> int:
        assert self.out_channels
        return ceil_div(out_channels, self.out_channels)

    def splits(self, x: Tensor, most: int | None = None) -> Splits:
        """Split the rows of `x` for a reduction."""
        tiles, channel_tiles = self.grid(x)
        most = min(MAX_SPLITS, most or ceil_div(_REDUCTION_PROGRAMS, channel_tiles))
        rows_per_split = ceil_div(tiles, most) * self.rows
        return Splits(ceil_div(x.shape[0], rows_per_split), rows_per_split, *x.shape)

    def splits_for_one_wave(self, card: Card, x: Tensor, channel_tiles: int) -> Splits:
        """Few enough splits that all programs, `channel_tiles` for each, run in one wave."""
        return self.splits(x, max(self.programs_per_sm * card.num_sms // channel_tiles, 1))


# One program merges all the partial results of a few channels.
MERGE_TILE = Tile(rows=MAX_SPLITS, channels=8)
VECTOR_TILE = Tile(rows=1, channels=256)
_TILES = (Tile(rows=128, channels=16), Tile(rows=64, channels=32), Tile(rows=32, channels=64))


def tile_for(x: Tensor) -> Tile:
    tile = next((tile for tile in _TILES if x.shape[1] <= tile.channels), _TILES[-1])
    # float64 arithmetic takes several times the registers.
    return tile._replace(rows=tile.rows // 4) if x.element_size() == 8 else tile


def gemm_persistent_tile(card: Card, x: Tensor, out_channels: int) -> Tile:
    """A large tile if most SMs then get one, or else a small one."""
    channels = _gemm_step(x)
    # 192 output channels are three tiles of 64, but would waste a quarter of two of 128.
    tile_out = 64 if 0 < out_channels % 128 <= 64 else 128
    if 2 * ceil_div(x.shape[0], 128) * ceil_div(out_channels, tile_out) < card.num_sms:
        programs = _small_programs(card, x, out_channels)
        return Tile(32, channels, 64, warps=4, programs_per_sm=programs)
    # sm_120 needs more registers for the same tile.
    rows = 128 if card.large_smem or (x.element_size() == 2 and card.capability < 120) else 64
    return Tile(rows, channels, tile_out, stages=4 if card.large_smem else 3)


def gemm_forward_tile(card: Card, x: Tensor, out_channels: int) -> Tile | None:
    """None if no tile lets several programs share an SM."""
    if not card.convolves(x.dtype) or out_channels > 128:
        return None
    programs = _small_programs(card, x, out_channels)
    wide = out_channels > 64 and (card.large_smem or _alignment(x, out_channels) == 8)
    return Tile(64, _gemm_step(x), 128 if wide else 64, warps=4, programs_per_sm=programs)


def gemm_backward_tile(card: Card, x: Tensor, out_channels: int) -> Tile | None:
    """None if no tile fits. A program holds the wgrad of all `out_channels` in registers."""
    tile_out, alignment = max(next_power_of_2(out_channels), 64), _alignment(x, out_channels)
    # Narrow loads take more registers for their addresses.
    if x.shape[0] >= MOST_INT32_ROWS or tile_out > {8: 256, 1: 64}.get(alignment, 128):
        return None
    if x.element_size() != 2:
        # float32 needs twice the room, and unaligned would get an 8-wide TF32 MMA, which has been
        # reported to fault. float64 comes here only in the interpreter.
        fits = x.element_size() == 8 or (card.large_smem and alignment >= 4)
        return Tile(16, 128, tile_out) if fits and tile_out <= 128 else None
    if tile_out == 256 and not (card.large_smem or card.capability == 80):
        return Tile(16, 64, tile_out)
    rows = 32 if card.large_smem and (alignment >= 4 or tile_out == 64) else 16
    return Tile(rows, 64, tile_out, warps=4, programs_per_sm=2)


def _gemm_step(x: Tensor) -> int:
    """128 bytes of a row. Both forward GEMMs take the same steps, so that they round alike."""
    return 128 // x.element_size()


def _small_programs(card: Card, x: Tensor, out_channels: int) -> int:
    """Of four warps, on an SM. Narrow loads take registers, and so do operands before sm_90."""
    return 3 if card.large_smem and _alignment(x, out_channels) == 8 else 2


def _alignment(x: Tensor, out_channels: int) -> int:
    return gcd(8, x.shape[1], x.stride(0), out_channels)


def _is_aligned_3x3(card: Card, conv_weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether this is a 2-D 3x3 with channels that can be prefetched."""
    out_channels, channels, *size = conv_weight.shape
    return size == [3, 3] and card.convolves(dtype) and channels % 8 == out_channels % 4 == 0


def _are_conv_operands(x: Tensor, conv_weight: Tensor) -> bool:
    packed = x.is_contiguous() and conv_weight.movedim(1, -1).is_contiguous()
    return packed and x.dtype == conv_weight.dtype and x.shape[:-1].numel() < MOST_INT32_ROWS


def _conv_tile_out(conv_weight: Tensor) -> int:
    return max(next_power_of_2(conv_weight.shape[0]), 16)


def conv_forward_tile(card: Card, x: Tensor, conv_weight: Tensor) -> Tile | None:
    """None where cuDNN is better. With few rows, the tiles are shorter and take fewer steps."""
    suits = _is_aligned_3x3(card, conv_weight, x.dtype) and conv_weight.shape[0] <= 64
    if not (suits and _are_conv_operands(x, conv_weight)):
        return None
    many = x.shape[:-1].numel() > 150 * card.num_sms
    rows, channels = (128, 64) if many else (64, 64 if conv_weight.shape[1] % 128 else 128)
    programs = 3 if card.large_smem else 2
    return Tile(rows, channels, _conv_tile_out(conv_weight), warps=4, programs_per_sm=programs)


def suits_conv_backward(card: Card, conv_weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the 3x3's backward kernels beat cuDNN for a conv weight of this shape."""
    # Computing dgrad twice pays only with arithmetic to spare. On sm_80 the tile also spills, and
    # on sm_100 only one program fits on an SM.
    fast = card.capability == 90 and not card.slow_mma
    # A program holds the wgrad of all nine taps in registers, and narrow loads take more.
    fits = conv_weight.shape[0] <= (16 if conv_weight.shape[0] % 8 else 32)
    return fast and fits and _is_aligned_3x3(card, conv_weight, dtype)


def conv_wgrad_tile(card: Card, x: Tensor, conv_weight: Tensor) -> Tile | None:
    if not (suits_conv_backward(card, conv_weight, x.dtype) and _are_conv_operands(x, conv_weight)):
        return None
    return Tile(32, 64, _conv_tile_out(conv_weight), warps=4, programs_per_sm=2)


def conv_dgrad_tile(conv_weight: Tensor) -> Tile:
    if conv_weight.shape[1] <= 64:
        return Tile(64, 64, _conv_tile_out(conv_weight), warps=4, programs_per_sm=4)
    return Tile(64, 128, _conv_tile_out(conv_weight), programs_per_sm=2)


def stem_tile(card: Card, window_elements: int, out_channels: int) -> Tile:
    if card.capability // 10 == 10 and out_channels % 32:  # With four warps, wgrad would spill.
        return Tile(32, window_elements, 64)
    return Tile(32, window_elements, 64, warps=4, programs_per_sm=2)


def fold_tile(channels: int) -> Tile:
    return Tile(min(2048 // channels, 128), channels, warps=4)
