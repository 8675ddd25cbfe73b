"""Launching a kernel, in two steps, because Python's time per launch is most of an eager step's.

A function marked `per_layout` works out the grid and the scalar arguments, once for each layout of
its tensors, and returns a `Launch`. Calling that with the pointers starts the kernel.
"""

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from operator import itemgetter
from typing import Any, TypeVar, TypeVarTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from .devices import INTERPRETED
from .operands import Size
from .tiles import Tile

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# The interpreter has no binaries, and AMD's are specialised on the sizes of the tensors too.
_KEEPS_BINARIES = not (INTERPRETED or torch.version.hip)
# A step of DenseNet-121 takes about 600 entries.
_MOST_LAYOUTS = 16_384
_by_layout: dict[Hashable, Any] = {}
forget_layouts = _by_layout.clear


def per_layout(function: Callable[[*Ts], T]) -> Callable[[*Ts], T]:
    """Cache `function` by its arguments, where a tensor counts by its shape, strides and type."""

    def cached(*arguments: *Ts) -> T:
        layouts = [
            (a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else a for a in arguments
        ]
        result: T | None = _by_layout.get(key := (function, *layouts))
        if result is None:
            if len(_by_layout) >= _MOST_LAYOUTS:
                forget_layouts()
            result = _by_layout[key] = function(*arguments)
        return result

    return cached


class Kernel:
    """`triton.jit`, with one binary for all values of the `int` arguments."""

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = {name: kind for name, kind in function.__annotations__.items() if name != "return"}

        def named(*wanted: object) -> list[str]:
            return [name for name, kind in kinds.items() if any(kind is each for each in wanted)]

        self.jit = triton.jit(function, do_not_specialize=named(int))
        pointers, scalars = named(tl.tensor), named(int, tl.float64, tl.constexpr)
        self.pointers, self.scalars = itemgetter(*pointers), itemgetter(*scalars)
        self.sizes, self.constants = itemgetter(*named(int)), itemgetter(*named(tl.constexpr))
        # From the pointers and then the scalars, to the order of the signature.
        self.in_order = itemgetter(*map((pointers + scalars).index, kinds))
        self.binaries: dict[Hashable, Any] = {}


class Launch:
    """A kernel with all its arguments but the pointers. `shape` is its `rows` and `channels`."""

    def __init__(
        self, kernel: Kernel, grid: tuple[int, int], tile: Tile, shape: Size, **scalars: Any
    ) -> None:
        scalars["rows"], scalars["channels"] = shape
        scalars["TILE_ROWS"], scalars["TILE_CHANNELS"], scalars["TILE_OUT"] = tile[:3]
        scalars["STAGES"] = tile.stages
        # Triton passes an `int` argument in 32 bits, and wraps a larger one without a word.
        if (largest := max(kernel.sizes(scalars))) >= 2**31:
            raise ValueError(
                f"the Triton kernels take fewer than 2^31 positions in a batch, and strides below "
                f"2^31, but this call has {largest:,}; split the batch, or use backend='torch'"
            )
        self._kernel, self._grid, self._tile = kernel, (*grid, 1), tile
        self._scalars, self._constants = kernel.scalars(scalars), kernel.constants(scalars)
        self._runners: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, **pointers: Tensor | None) -> None:
        """The kernel's first pointer is never None."""
        tensors = self._kernel.pointers(pointers)
        values = self._kernel.in_order(tensors + self._scalars)
        if not _KEEPS_BINARIES:
            with torch.cuda.device_of(tensors[0]):
                self._through_triton(values)
            return
        active = driver.active
        device = active.get_current_device()
        # Triton launches on the current device, wherever the tensors are.
        if tensors[0].get_device() not in (device, -1):
            with torch.cuda.device_of(tensors[0]):
                return self(**pointers)
        # With the constants and the tile, this is all that Triton specialises on for NVIDIA.
        key = (device, *[t if t is None else (t.dtype, t.data_ptr() & 15) for t in tensors])
        runner = self._runners.get(key)
        if runner is None:
            binaries, full_key = self._kernel.binaries, (self._tile, self._constants, key)
            if full_key not in binaries:
                binaries[full_key] = self._through_triton(values)
                return
            runner = self._runners[key] = binaries[full_key][self._grid]
        runner(*values, stream=active.get_current_stream(device))

    def _through_triton(self, values: tuple[Any, ...]) -> Any:
        """Triton's own launch, which finds or compiles the binary, and returns it."""
        tile = self._tile
        options = {
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "maxnreg": tile.most_registers,
        }
        return self._kernel.jit[self._grid](*values, **options)


def as_matrix(x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1])


def strides(alignment: str = "ALIGN", /, **tensors: Tensor | None) -> dict[str, int]:
    """Kernel arguments for tensors with equal channels: each `name_stride`, and `alignment`.

    The last is a power of two that divides the channels and every row stride, and so sets how many
    elements a load can take at once. Triton by itself detects only divisibility by 16.
    """
    arguments = {
        f"{name}_stride": 0 if tensor is None else as_matrix(tensor).stride(0)
        for name, tensor in tensors.items()
    }
    channels = [tensor.shape[-1] for tensor in tensors.values() if tensor is not None]
    return arguments | {alignment: gcd(8, *channels, *arguments.values())}


def gemm_strides(x: Tensor, conv_weight: Tensor) -> dict[str, int]:
    """`strides` for a 1x1 on a buffer's first channels, and `X_ALIGN` for its row stride alone.

    The GEMMs read on to a multiple of that, and discard the extra channels. So their loads stay
    wide where the growth rate, such as 12, is no multiple of 8.
    """
    scalars = strides(x=x, conv_weight=conv_weight.view(conv_weight.shape[0], -1))
    return scalars | {"X_ALIGN": gcd(8, scalars["x_stride"])}


def conv_scalars(shape: Size, conv_weight: Tensor) -> dict[str, int]:
    """Kernel arguments for a 3x3 convolution of images of `shape`."""
    out_channels, channels, *_ = conv_weight.shape
    return {"H": shape[1], "W": shape[2], "CHANNELS": channels, "OUT_CHANNELS": out_channels}


def in_3d(values: Sequence[int], filler: int = 1) -> Size:
    """One for each of `D`, `H` and `W`, with `filler` for the axes that are missing."""
    return (filler, filler, filler, *values)[-3:]


def pooling(x: Tensor, pool: Size) -> dict[str, int]:
    """Kernel arguments for average pooling. `D` is 1 for images, and `H` too for signals."""
    D, H, W = in_3d(x.shape[1:-1] if pool else ())
    POOL_D, POOL_H, POOL_W = in_3d(pool)
    return {"D": D, "H": H, "W": W, "POOL_D": POOL_D, "POOL_H": POOL_H, "POOL_W": POOL_W}
