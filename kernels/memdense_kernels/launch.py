"""Where the kernels can run, and what every launch has in common."""

from typing import Any, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import Tile

# Triton picks the interpreter or the compiler as each function is decorated, its own included.
INTERPRETED: bool = triton.knobs.runtime.interpret
_TRITON_INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


class Norm(Protocol):
    """One BatchNorm's per-channel vectors."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor: ...
    @property
    def mean(self) -> Tensor: ...
    @property
    def var(self) -> Tensor: ...
    @property
    def eps(self) -> float: ...


def refusal(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    if INTERPRETED != _TRITON_INTERPRETED:
        return "TRITON_INTERPRET changed after Triton was imported; set it before Python starts"
    if device.type == "cuda" or (device.type == "cpu" and INTERPRETED):
        return None
    return (
        "the kernels need CUDA tensors, or CPU tensors with TRITON_INTERPRET=1 set before Python "
        "starts (Triton's interpreter, which is slow and meant for testing)"
    )


def launch(kernel: Any, grid: tuple[int, ...], tile: Tile, like: Tensor, **arguments: Any) -> None:
    """Run `kernel` over matrices with the device and the shape of `like`."""
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(like):
        kernel[grid](
            rows=like.shape[0],
            channels=like.shape[1],
            TILE_ROWS=tile.rows,
            TILE_CHANNELS=tile.channels,
            num_warps=tile.warps,
            **arguments,
        )


def matrices(**tensors: Tensor) -> dict[str, Tensor | int]:
    """Each matrix as two kernel arguments: `name` and `name_stride`."""
    return tensors | {f"{name}_stride": tensor.stride(0) for name, tensor in tensors.items()}


def norm_arguments(norm: Norm) -> dict[str, Tensor | float]:
    return {
        "weight": norm.weight,
        "bias": norm.bias,
        "mean": norm.mean,
        "var": norm.var,
        "eps": float(norm.eps),
    }
