"""When the engine may stand in for ordinary modules at all. It accepts only what it knows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..compiling import runs_while_tracing
from .known import LABELLED_TENSORS
from .obstacle import Obstacle

ORDINARY_TYPES = (Tensor, nn.Parameter)
_DEVICES = ("cpu", "cuda", "mps")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Other dispatch modes are mostly meters and counters, which should see the engine.
_TRACERS = ("torch.fx.experimental.proxy_tensor", "torch._subclasses.fake_tensor")
_RECORDERS = ("torch.utils.checkpoint", "torch.autograd.graph")
# What the modules that the engine stands in for call.
_FUNCTIONS = (
    "batch_norm",
    "relu",
    "dropout",
    *(f"{name}{axes}d" for name in ("conv", "max_pool", "avg_pool") for axes in (1, 2, 3)),
)
_FUNCTION_HOMES = (None, "torch.nn.functional", "torch._jit_internal")  # None is for builtins.


def is_transformed(x: object) -> bool:
    """Whether `x` holds no data, or something other than `torch.compile` traces the call."""
    return (
        not isinstance(x, Tensor)
        or torch.jit.is_tracing()
        # Not `is_exporting()`, which torch 2.11 takes as true under any compilation.
        or torch.compiler._is_exporting_flag
        or x.is_meta
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _has_dispatch_mode_from(_TRACERS)
    )


def obstacle_to(x: Tensor) -> Obstacle | None:
    """What keeps the engine from a call on `x`, whatever the modules are."""
    if type(x) not in ORDINARY_TYPES and not _is_only_labelled(type(x)):
        return Obstacle("the input", f"is a {type(x).__name__}", "pass a plain torch.Tensor")
    if x.layout != torch.strided or (not torch.compiler.is_compiling() and x.is_neg()):
        return Obstacle("the input", "is not an ordinary dense tensor", "pass one")
    if x.device.type not in _DEVICES or x.dtype not in _DTYPES:
        complaint = f"is {x.dtype} on {x.device.type}"
        return Obstacle("the input", complaint, "use a floating-point type on the CPU, CUDA or MPS")
    return obstacle_to_any_call()


def obstacle_to_any_call() -> Obstacle | None:
    for mode in _get_current_function_mode_stack():
        if type(mode) is not DeviceContext:
            return _inside(type(mode).__name__)
    if _has_dispatch_mode_from(_RECORDERS):
        return _inside("selective checkpointing or another recorder of tensors")
    if patched := _patched_function():
        return Obstacle(f"the function torch.nn.functional.{patched}", "has been replaced")
    return None


def _inside(mode: str) -> Obstacle:
    complaint = f"is made under {mode}, which has to see every operator"
    return Obstacle("the call", complaint, "call the model outside it")


def _is_only_labelled(kind: type[Tensor]) -> bool:
    return (
        not torch.compiler.is_compiling()
        and kind.__torch_function__.__module__ in LABELLED_TENSORS
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def _has_dispatch_mode_from(homes: tuple[str, ...]) -> bool:
    return not torch.compiler.is_compiling() and any(
        type(mode).__module__ in homes for mode in _get_current_dispatch_mode_stack()
    )


@runs_while_tracing
def _patched_function() -> str | None:
    for name in _FUNCTIONS:
        function = getattr(F, name)
        home = getattr(function, "__globals__", {}).get("__name__")
        if home not in _FUNCTION_HOMES or getattr(function, "__name__", None) != name:
            return name
    return None
