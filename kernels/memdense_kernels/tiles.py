"""How a matrix is divided among programs.

Tiles come from fixed tables. Autotuning would compile once per channel count, and would have to
clone the buffers that the kernels update in place.
"""

from typing import NamedTuple

from torch import Tensor

# A reduction leaves at most this many partial results per channel, whatever the row count.
MAX_SPLITS = 512
# Enough programs to fill the largest GPU several times over.
_REDUCTION_PROGRAMS = 1024


class Card(NamedTuple):
    """What the GEMMs need to know of a GPU."""

    capability: int  # 90 for sm_90.
    num_sms: int
    tf32: bool = True  # Whether float32 operands are rounded as tensor cores need them.

    @property
    def large_smem(self) -> bool:
        """sm_90 and sm_100 multiply from shared memory, and have over twice as much as sm_86."""
        return self.capability // 10 in (9, 10)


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

    def grid(self, x: Tensor) -> tuple[int, int]:
        """One program for each tile of `x`."""
        return ceil_div(x.shape[0], self.rows), self.channel_tiles(x)

    def channel_tiles(self, x: Tensor) -> int:
        return ceil_div(x.shape[1], self.channels)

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
_TILES = (Tile(rows=128, channels=16), Tile(rows=64, channels=32), Tile(rows=32, channels=64))


def tile_for(x: Tensor) -> Tile:
    tile = next((tile for tile in _TILES if x.shape[1] <= tile.channels), _TILES[-1])
    # float64 arithmetic takes several times the registers.
    return tile._replace(rows=tile.rows // 4) if x.element_size() == 8 else tile


def gemm_forward_tile(card: Card, x: Tensor, out_channels: int) -> Tile:
    """A large tile if most SMs then get one, or else a small one."""
    channels = max(128 // x.element_size(), 16)  # Each step reads 128 bytes of a row.
    # 192 output channels are three tiles of 64, but would waste a quarter of two of 128.
    tile_out = 64 if 0 < out_channels % 128 <= 64 else 128
    if 2 * ceil_div(x.shape[0], 128) * ceil_div(out_channels, tile_out) < card.num_sms:
        return Tile(32, channels, 64, warps=4, programs_per_sm=3)
    rows = 128 if card.large_smem or x.element_size() == 2 else 64
    return Tile(rows, channels, tile_out, stages=4 if card.large_smem else 3)


def gemm_backward_tile(card: Card, x: Tensor, out_channels: int) -> Tile | None:
    """None if no tile fits. A program holds the wgrad of all `out_channels` in registers."""
    tile_out = max(next_power_of_2(out_channels), 64)
    if x.element_size() == 2:
        if tile_out <= 128:
            return Tile(32, 64, tile_out, warps=4, programs_per_sm=2)
        return Tile(32, 64, tile_out, warps=4, programs_per_sm=2) if tile_out == 256 else None
    # float32 needs twice the room, and unaligned would get an 8-wide TF32 MMA, which has been
    # reported to fault. float64 comes here only in the interpreter.
    aligned = (x.shape[1] | x.stride(0) | out_channels) % 4 == 0
    fits = x.element_size() == 8 or (card.large_smem and aligned)
    return Tile(16, 128, tile_out) if fits and tile_out <= 128 else None
