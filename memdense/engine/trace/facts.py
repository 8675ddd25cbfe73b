"""The state of a module tree that a trace rests on, and the check that it is still the same.

`torch.compile` traces that check, and so guards on all that it reads.
"""

from collections import OrderedDict
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from ..._utils.hooks import has_hooks
from .watcher import CONSTANTS

# How `frozen` marks a value that the code is not shown, one that is not there, and a child.
HIDDEN, ABSENT, CHILD = ("hidden",), ("absent",), "child"
SEQUENCES, MAPPINGS = (list, tuple), (dict, OrderedDict)
MOST_NESTING = 4  # Deeper values are hidden, since a list or a dict may hold itself.


class ModuleFacts(NamedTuple):
    """A tree's modules are listed parents first, and others refer to them by that index."""

    parent: int
    name: str  # In the parent.
    first: int  # Its own index, or the earlier one of a module that the tree holds twice.
    kind: type[nn.Module]
    hooked: bool
    children: tuple[str, ...]
    attributes: tuple[tuple[str, object], ...]  # With their `frozen` values.

    @property
    def reads_container(self) -> bool:
        """Whether a list or a dict, which can change in place, is among the attributes."""
        return any(isinstance(old, tuple) and len(old) > 1 for _, old in self.attributes)

    def holds(self, module: nn.Module) -> bool:
        return (
            type(module) is self.kind
            and tuple(module._modules.keys()) == self.children
            and (self.parent < 0 or is_hooked(module) == self.hooked)
            and all(frozen_attribute(module, name) == old for name, old in self.attributes)
        )


def modules_if_unchanged(root: nn.Module, facts: Sequence[ModuleFacts]) -> list[nn.Module] | None:
    modules: list[nn.Module] = []
    for each in facts:
        module = root if each.parent < 0 else modules[each.parent]._modules[each.name]
        if module is None or not each.holds(module):
            return None
        if each.first < len(modules) and modules[each.first] is not module:
            return None
        modules.append(module)
    return modules


def listed_modules(root: nn.Module, facts: Sequence[ModuleFacts]) -> list[nn.Module]:
    """Those of a tree that is known to have the same names."""
    modules = [root]
    for each in facts[1:]:
        modules.append(modules[each.parent].get_submodule(each.name))
    return modules


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of `module` runs more than its class's `forward`."""
    return has_hooks(module) or "forward" in vars(module)


def frozen_attribute(module: nn.Module, name: str) -> object:
    for table in (vars(module), module._parameters, module._buffers):
        if name in table:
            return frozen(table[name], module)
    return ABSENT


def frozen(value: Any, owner: nn.Module, depth: int = 0) -> object:
    """An attribute's value in a form that does not change, and keeps no module or tensor alive."""
    if depth > MOST_NESTING:
        return HIDDEN
    if isinstance(value, CONSTANTS):
        return value
    if type(value) in SEQUENCES:
        return type(value), tuple([frozen(item, owner, depth + 1) for item in value])
    if type(value) in MAPPINGS:
        pairs = [(frozen(k, owner), frozen(v, owner, depth + 1)) for k, v in value.items()]
        return type(value), tuple(pairs)
    if isinstance(value, nn.Module):
        return _place(value, owner)
    if isinstance(value, FunctionType):
        return HIDDEN if value.__closure__ else value
    return value if isinstance(value, BuiltinFunctionType) else HIDDEN


def _place(module: nn.Module, owner: nn.Module) -> tuple[str, ...]:
    """The names that lead to a child of `owner`, or to a child of one, such as a Sequential."""
    for name, child in owner._modules.items():
        if child is module:
            return CHILD, name
    for name, child in owner._modules.items():
        for inner_name, inner in child._modules.items() if child is not None else ():
            if inner is module:
                return CHILD, name, inner_name
    return HIDDEN
