"""Telling a module that behaves as its class was written from one that a user has reached into."""

from torch import nn
from torch.nn.modules import module as torch_module

_AUTHORS = ("torch.nn.modules.", "memdense.")


def is_stock(module: nn.Module) -> bool:
    """Whether calling `module` runs torch's or memdense's own `forward`, and no hook."""
    return is_stock_class(type(module)) and not (is_reached_into(module) or has_global_hooks())


def is_stock_class(kind: type[nn.Module]) -> bool:
    # A function's globals name the file it was written in, even through `functools.wraps`.
    home: str = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    return home.startswith(_AUTHORS)


def is_reached_into(module: nn.Module) -> bool:
    state = module.__dict__
    return bool(
        "forward" in state
        or "_conv_forward" in state
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
