"""Telling, in a fraction of the time that planning takes, that no module has been edited."""

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.hooks import is_unpatched_class
from ..._utils.torch_private import is_fsdp_managed, without_function_modes
from .container import settings_of

_nbytes, _requires_grad = attrgetter("nbytes"), attrgetter("requires_grad")
_hooks = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_registries = attrgetter("_modules", "_parameters", "_buffers")


def reason_against_snapshot(container: nn.Module) -> str | None:
    """Tensors that are made anew for each call would be kept alive, and would never match."""
    if getattr(container, "_is_replica", False):
        return "DataParallel copies the model for each call"
    for module in container.modules():
        if is_fsdp_managed(module):
            return "FSDP gathers the parameters anew for each call"
        if module is not container and any(isinstance(v, Tensor) for v in vars(module).values()):
            return "a module holds a tensor that is no parameter or buffer, as pruning makes it"
        for registry, kind in ((module._parameters, nn.Parameter), (module._buffers, Tensor)):
            tensors = [tensor for tensor in registry.values() if tensor is not None]
            if any(type(t) is not kind or t.layout != torch.strided for t in tensors):
                return "a parameter or a buffer is not an ordinary one"
    return None


class Snapshot:
    """All that the planner reads below a container: classes, attributes, hooks and tensors.

    Each check is a few loops that run in C. It holds no reference to the container itself, which
    holds the snapshot: a cycle would keep a deleted model's memory until garbage is collected.
    """

    def __init__(self, container: nn.Module) -> None:
        _, *self._modules = container.modules()
        self._classes = list({type(module) for module in container.modules()})
        # Whatever is mutable: values are compared by identity, and lengths show what was added.
        tables = [*_registries(container)]
        self._lists: list[list[Any]] = []  # A pooling keeps a `kernel_size` list as it was given.
        for module in self._modules:
            tables += [vars(module), *_registries(module), *_hooks(module)]
            if type(module).__module__.startswith("torch."):
                self._lists += [value for value in vars(module).values() if type(value) is list]
        self._empty = [table for table in tables if not table]
        self._filled = [table for table in tables if table] + self._lists
        self._values = [table.values() for table in tables if table] + self._lists
        self._params = list(container.parameters())
        self._tensors = [*self._params, *container.buffers()]
        self._conv_weights = [tensor for tensor in self._tensors if tensor.dim() > 1]

        self._objects = list(self._live_objects(container))
        self._facts = self._live_facts(container)
        self._trained = list(map(_requires_grad, self._params))

    def holds(self, container: nn.Module) -> bool:
        # Under `torch.set_default_device`, each of these reads would go through Python.
        with without_function_modes():
            return (
                all(map(is_, self._live_objects(container), self._objects))
                and list(map(_requires_grad, self._params)) == self._trained
                and self._live_facts(container) == self._facts
            )

    def may_hold_again(self, container: nn.Module) -> bool:
        """Whether only flags have changed, as `eval()` or `requires_grad_()` changes them."""
        pairs = zip(self._live_objects(container), self._objects, strict=False)
        return self._live_facts(container) == self._facts and all(
            live is old or type(live) is type(old) is bool for live, old in pairs
        )

    def _live_objects(self, container: nn.Module) -> Iterator[object]:
        modules = self._modules
        tables: Iterable[object] = chain.from_iterable(self._values)
        return chain(tables, map(type, modules), map(vars, modules), _registries(container))

    def _live_facts(self, container: nn.Module) -> tuple[object, ...]:
        """`tensor.data = other` changes these, and leaves the tensor the same object."""
        tensors = self._tensors
        return (
            (type(container), settings_of(container)[:2]),
            list(map(is_unpatched_class, self._classes)),
            any(self._empty),
            list(map(len, self._filled)),
            list(map(Tensor.data_ptr, tensors)),
            list(map(_nbytes, tensors)),
            list(map(Tensor.size, self._conv_weights)),
            list(map(Tensor.stride, self._conv_weights)),
        )
