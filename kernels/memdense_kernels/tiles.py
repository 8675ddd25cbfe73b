"""How a matrix is divided among programs.

Tiles come from a fixed table. Autotuning would compile once per width and would have to clone
the buffers that the kernels update in place.
"""

from dataclasses import dataclass

from torch import Tensor

# A reduction leaves at most this many partial results per channel, whatever the row count.
MAX_PARTS = 512
# Enough programs to fill the largest GPU several times over.
_REDUCTION_PROGRAMS = 1024


def _ceil_div(total: int, step: int) -> int:
    return -(-total // step)


@dataclass(frozen=True)
class Tile:
    rows: int
    channels: int
    warps: int = 8

    def grid(self, x: Tensor) -> tuple[int, int]:
        """One program for each tile of `x`."""
        return _ceil_div(x.shape[0], self.rows), self.columns(x)

    def columns(self, x: Tensor) -> int:
        return _ceil_div(x.shape[1], self.channels)

    def parts(self, x: Tensor) -> tuple[int, int]:
        """Split the rows of `x` for a reduction: the number of parts, and the rows in each."""
        tiles, columns = self.grid(x)
        most = min(MAX_PARTS, _ceil_div(_REDUCTION_PROGRAMS, columns))
        span = _ceil_div(tiles, most) * self.rows
        return _ceil_div(x.shape[0], span), span


# One program merges all the partial results of a few channels.
MERGE_TILE = Tile(rows=MAX_PARTS, channels=8)
_TILES = (Tile(rows=128, channels=16), Tile(rows=64, channels=32), Tile(rows=32, channels=64))


def tile_for(x: Tensor) -> Tile:
    return next((tile for tile in _TILES if x.shape[1] <= tile.channels), _TILES[-1])
