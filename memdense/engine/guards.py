"""When the engine may stand in for ordinary modules at all. It accepts only what it knows."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

_DEVICES = ("cpu", "cuda", "mps")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_ordinary(tensor: object) -> bool:
    """Whether `tensor` is plain data: no subclass, proxy or sparse layout."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
    )


def runs_eagerly(x: Tensor) -> bool:
    """Whether `x` holds data to compute on, with nothing tracing or transforming the call."""
    return (
        not torch.compiler.is_exporting()
        and not torch.jit.is_tracing()
        and is_ordinary(x)
        and x.device.type in _DEVICES
        and x.dtype in DTYPES
        and x.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is None
    )


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` does anything but run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
