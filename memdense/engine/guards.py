"""When the engine may stand in for ordinary modules at all. It accepts only what it knows."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_DEVICES = ("cpu", "cuda", "mps")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_RECORDERS = (
    "torch.fx.experimental.proxy_tensor",
    "torch.utils.checkpoint",
    "torch.autograd.graph",
)


def is_ordinary(tensor: object) -> bool:
    """Whether `tensor` is plain data: no subclass, proxy, sparse layout or lazy negation."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_neg()
    )


def runs_eagerly(x: Tensor) -> bool:
    """Whether `x` holds data to compute on, with nothing tracing or transforming the call."""
    return (
        not torch.jit.is_tracing()
        and is_ordinary(x)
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
    return any(
        type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()
    ) or any(type(mode).__module__ in _RECORDERS for mode in _get_current_dispatch_mode_stack())
