"""When the engine may stand in for ordinary modules at all. It accepts only what it knows."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])

# No subclass and no proxy.
ORDINARY_TYPES = (Tensor, nn.Parameter)
_DEVICES = ("cpu", "cuda", "mps")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_RECORDERS = (
    "torch.fx.experimental.proxy_tensor",
    "torch.utils.checkpoint",
    "torch.autograd.graph",
)


def runs_while_tracing(function: FunctionT) -> FunctionT:
    """Make `torch.compile` call `function` on constants, and take the result as a constant.

    This is `torch.compiler.assume_constant_result`, which would import the whole compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def can_fuse(x: Tensor) -> bool:
    """Whether `x` holds data, with nothing but `torch.compile` tracing or transforming the call."""
    return (
        not torch.jit.is_tracing()
        # Not `is_exporting()`, which torch 2.11 takes as true under any compilation.
        and not torch.compiler._is_exporting_flag
        and type(x) in ORDINARY_TYPES
        and x.layout == torch.strided
        and (torch.compiler.is_compiling() or not x.is_neg())
        and x.device.type in _DEVICES
        and x.dtype in _DTYPES
        and x.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and not _is_intercepted()
    )


def _is_intercepted() -> bool:
    """Whether a mode is active that needs to see the ordinary modules' own operators."""
    # A function mode may redefine `F.conv2d`, say. Dispatch modes are mostly meters and counters,
    # which should see the engine, except those of torch's that record or replay tensors.
    if any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()):
        return True
    return not torch.compiler.is_compiling() and any(
        type(mode).__module__ in _RECORDERS for mode in _get_current_dispatch_mode_stack()
    )
