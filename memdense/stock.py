"""Telling a module that behaves as its class was written from one that a user has reached into."""

from torch import nn
from torch.nn.modules import module as torch_module

from .compiling import runs_while_tracing

# What the `forward` of a known class calls on itself.
_HELPERS = ("_conv_forward", "_drop", "bn_function", "bottleneck_fn")


class Inspector:
    """It looks at each class once, so it must not outlive a call of the model."""

    def __init__(self) -> None:
        self._stock_classes: set[type] = set()

    def is_stock(self, module: nn.Module) -> bool:
        """Whether calling `module` runs the code of its class as it was written, and no hook."""
        kind, state = type(module), module.__dict__
        if kind not in self._stock_classes:
            if _has_global_hooks() or not is_stock_class(kind):
                return False
            self._stock_classes.add(kind)
        return not (_has_own_hooks(module) or "forward" in state or "_conv_forward" in state)


def is_memdenses(module: nn.Module) -> bool:
    """Whether its class is one of memdense's own, and not a user's subclass."""
    return type(module).__module__.startswith("memdense.")


def is_stock_class(kind: type[nn.Module]) -> bool:
    # A compiled graph is guarded on what it passes.
    return _is_as_written(kind, kind.forward)


@runs_while_tracing
def _is_as_written(kind: type[nn.Module], _forward: object) -> bool:
    if kind.__call__ is not nn.Module._wrapped_call_impl:
        return False
    for owner in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name in vars(owner).keys() & ("forward", "_call_impl", *_HELPERS):
            method = vars(owner)[name]
            # Unlike its own names, a function's code and globals survive `functools.wraps`.
            home = getattr(method, "__globals__", {}).get("__name__")
            if (
                home != owner.__module__
                or method.__code__.co_qualname != f"{owner.__qualname__}.{name}"
            ):
                return False
    return True


def has_own_helpers(layer: nn.Module) -> bool:
    """The rest of `is_stock`, which only a dense layer needs."""
    return any(name in layer.__dict__ for name in _HELPERS)


def has_hooks(module: nn.Module) -> bool:
    return _has_global_hooks() or _has_own_hooks(module)


def _has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
