"""Taking the CUDA path on a machine with no GPU: kernels are compiled as launched, and not run.

Tensors stay on the CPU. A launch goes as far as the driver's call, so each binary is specialised
as it would be on the card. Triton's interpreter must be off.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from memdense.engine.ops.backends import select, self_check
from memdense.engine.ops.backends.gemm_ops import GemmOps
from memdense.engine.ops.backends.triton_ops import TritonOps
from memdense_kernels import Card

# The T4, A100, RTX 3090, RTX 4090, H100 SXM, B200 and RTX 5090.
NUM_SMS = {75: 40, 80: 108, 86: 82, 89: 128, 90: 132, 100: 148, 120: 170}
# The most shared memory that a program may opt in to.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# Before the kernel's own: the grid, the stream, the function, two of metadata and two hooks.
_LAUNCHER_ARGUMENTS = 9


class LaunchRecord(NamedTuple):
    binary: Any
    scalars: dict[str, Any]
    bytes: int  # A kernel that updates a matrix in place takes it twice, so it counts twice.
    grid: tuple[int, ...]


def operand_bytes(tree: object) -> int:
    return sum(
        # An expanded axis is read once.
        leaf.element_size() * prod(n for n, s in zip(leaf.shape, leaf.stride(), strict=True) if s)
        for leaf in tree_leaves(tree)
        if isinstance(leaf, torch.Tensor)
    )


class _Driver:
    def __init__(self, capability: int) -> None:
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return int(self._target.arch)  # Triton keeps a target and binaries for each device.

    def get_current_stream(self, device: int) -> int:
        return 0


# A binary keeps its launcher for good, so the launcher looks here for what to call.
_listeners: list[Callable[..., None]] = []


def _load_nothing(binary: Any) -> None:
    def launcher(*arguments: Any) -> None:
        for listener in _listeners:
            listener(binary, arguments[:3], arguments[_LAUNCHER_ARGUMENTS:])

    binary._run = launcher
    binary._init_handles = lambda: None


@contextmanager
def absent_gpu(capability: int, *, record: bool = True) -> Iterator[list[LaunchRecord]]:
    """Make `backend="triton"` choose its ops as on that card, and collect the launches."""
    launches: list[LaunchRecord] = []

    def listener(binary: Any, grid: tuple[int, ...], values: Sequence[Any]) -> None:
        pairs = zip(binary.src.fn.arg_names, values, strict=True)
        scalars = {name: value for name, value in pairs if isinstance(value, int | float)}
        launches.append(LaunchRecord(binary, scalars, operand_bytes(values), grid))

    card = Card(capability, NUM_SMS[capability]) if capability >= 80 else None
    triton.runtime.driver.set_active(_Driver(capability))
    with (
        mock.patch.object(CompiledKernel, "_init_handles", _load_nothing),
        mock.patch(f"{__name__}._listeners", [listener] if record else []),
        mock.patch.object(TritonOps, "refusal", lambda device: None),
        mock.patch.object(GemmOps, "card_of", lambda device: card),
        mock.patch.object(torch.Tensor, "is_cpu", False),
    ):
        yield launches


def run_self_check(dtype: torch.dtype) -> None:
    """Launch what `backend="auto"` does on first use, inside `absent_gpu`."""
    device = torch.device("cpu")
    for ops in select.triton_candidates(device, gemms=True):
        self_check.exercise(ops, device, dtype)
