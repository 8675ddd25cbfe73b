"""Telling a module that behaves as its class was written from one that a user has reached into."""

from torch import nn
from torch.nn.modules import module as torch_module

_AUTHORS = ("torch.nn.modules.", "memdense.")


def is_stock(module: nn.Module) -> bool:
    """Whether calling `module` runs torch's or memdense's own `forward`, and no hook."""
    # A function's globals name the file it was written in, even through `functools.wraps`.
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return home.startswith(_AUTHORS) and not (
        "forward" in vars(module)
        or "_conv_forward" in vars(module)
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
