"""Copies of modules for a trace to run on, through which the real ones cannot be reached."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NoReturn

from torch import nn

from .facts import HIDDEN, MAPPINGS, MOST_NESTING, SEQUENCES, frozen
from .watcher import CONSTANTS, Untraceable, Watcher, function_of, is_constant

BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
# Of `nn.Module`'s own methods, those that only list children.
_READERS = ("children", "named_children", "modules", "named_modules", "get_submodule", "forward")


class Hidden:
    """Stands for a tensor, or any other object that a trace cannot follow. Any use stops it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        name = object.__getattribute__(self, "name")
        raise Untraceable(f"uses its `{name}`, which a trace cannot follow")

    __getattribute__ = __bool__ = __call__ = __eq__ = __hash__ = __repr__ = _refuse
    __getitem__ = __iter__ = __len__ = __gt__ = __lt__ = __mul__ = __rmul__ = _refuse


def _refuse_edit(*_: object, **__: object) -> NoReturn:
    raise Untraceable("edits one of its lists or dicts in its forward")


def _read_only(kind: type) -> type:
    edits = "append clear extend insert move_to_end pop popitem remove reverse setdefault sort"
    names = [*edits.split(), "update", "__setitem__", "__delitem__", "__iadd__", "__imul__"]
    members = {name: _refuse_edit for name in (*names, "__ior__") if hasattr(kind, name)}
    return type(kind.__name__, (kind,), members)


_List, _Dict = _read_only(list), _read_only(dict)


class _Attributes(dict[str, object]):
    """`Module.__getattr__` looks here first, for its parameters, so each read is noticed."""

    on_read: Callable[[str], None]

    def __contains__(self, name: Any) -> bool:
        self.on_read(name)
        return super().__contains__(name)


class StandIns:
    """It looks at each class once, so it must not outlive a trace."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._members: dict[type, dict[str, Hidden]] = {}

    def make(
        self,
        module: nn.Module,
        children: dict[str, Any],
        on_call: Callable[..., Any],
        on_read: Callable[[str], None],
    ) -> nn.Module:
        """A module with `module`'s class and plain attributes, whose calls go to `on_call`."""
        kind = type(module)
        if kind not in self._members:
            self._watcher.admit(kind)
            self._members[kind] = _hidden_members(kind)
        pairs = [*vars(module).items(), *module._parameters.items(), *module._buffers.items()]
        attributes = _Attributes(
            {n: self._shown(v, n, module, children) for n, v in pairs if n not in BOOKKEEPING}
        )
        attributes.on_read = on_read
        twin = blank_copy(kind)
        vars(twin).update(self._members[kind])
        vars(twin).update({name: attributes[name] for name in overridden(module)})
        vars(twin).update(_parameters=attributes, _buffers={}, _modules=_Dict(children))
        vars(twin).update(_compiled_call_impl=None, _call_impl=on_call)
        return twin

    def _shown(
        self, value: Any, name: str, module: nn.Module, children: dict[str, Any], depth: int = 0
    ) -> object:
        """What the code sees of `module`'s attribute `name`."""
        if depth > MOST_NESTING:
            return Hidden(name)
        if isinstance(value, CONSTANTS):
            return value
        inner = (name, module, children, depth + 1)
        if type(value) in SEQUENCES:
            items = [self._shown(item, *inner) for item in value]
            return tuple(items) if type(value) is tuple else _List(items)
        if type(value) in MAPPINGS and all(map(is_constant, value)):
            return _Dict({k: self._shown(v, *inner) for k, v in value.items()})
        summary: Any = frozen(value, module)
        if isinstance(value, nn.Module) and summary != HIDDEN:
            _, first, *others = summary
            return reduce(lambda parent, name: parent._modules[name], others, children[first])
        return value if summary is value and self._watcher.admit(value) else Hidden(name)


def blank_copy(kind: type[nn.Module]) -> nn.Module:
    """It has no `__del__`, which would release what the original holds, such as its hooks."""
    if hasattr(kind, "__del__"):
        members = {"__module__": kind.__module__, "__del__": lambda _: None}
        kind = type(kind.__name__, (kind,), members)
    return object.__new__(kind)


def overridden(module: nn.Module) -> list[str]:
    """The attributes that its class has too. No read of these is noticed."""
    return [name for name in vars(module).keys() - BOOKKEEPING if hasattr(type(module), name)]


def hide_attributes(twin: nn.Module) -> None:
    """For a module whose real call may set any of them, or add new ones."""

    def refuse(name: str) -> None:
        if name not in twin._modules:
            raise Untraceable(f"reads `{name}` from a module that may have set it")

    vars(twin)["_parameters"].on_read = refuse
    defaults = [name for name in dir(type(twin)) if is_constant(getattr(type(twin), name, twin))]
    vars(twin).update({name: Hidden(name) for name in defaults if not name.startswith("_")})


def _hidden_members(kind: type) -> dict[str, Hidden]:
    """Hooks, class attributes that could hold state, and methods such as `eval`."""
    members = {name: value for base in kind.__mro__[::-1] for name, value in vars(base).items()}
    names = [
        name
        for name, value in members.items()
        if (not name.startswith("__") and not is_constant(value) and not function_of(value))
        or (not name.startswith("_") and name not in _READERS and name in vars(nn.Module))
    ]
    return {name: Hidden(name) for name in (*names, *BOOKKEEPING)}
