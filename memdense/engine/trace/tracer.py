"""Recording a module's `forward` as a `torch.fx` graph, with torch's own modules as leaves.

`fx.symbolic_trace` would run on the real modules, and patch `nn.Module` for every thread.
"""

import functools
import operator
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer
from torch.overrides import TorchFunctionMode

from ..._utils.hooks import is_unpatched_class
from ..._utils.torch_private import has_own_call, tree_leaves
from ..plan.container import Efficient, plain_forward
from ..plan.known import NORMS, RECOMPUTABLE, full_name
from .facts import ModuleFacts, frozen_attribute, is_hooked
from .nodes import dropout_of, gives_tensor
from .stand_ins import StandIns, hide_attributes
from .watcher import Pin, Untraceable, Watcher, is_constant

# torch's modules that only call others or a function, and so are traced through.
_OPEN = (nn.Sequential, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_HOOKED = "has a hook, or a replaced forward"


class Trace(NamedTuple):
    graph: fx.Graph | None  # A `call_module` node's target is an index into `modules`.
    result: Any  # What `forward` returns, with proxies for its tensors.
    modules: list[nn.Module]
    paths: list[str]
    causes: dict[int, str]  # Why the root has no graph, or another module is not traced through.
    inlined: set[int]  # The modules whose `forward` is part of the graph.
    facts: list[ModuleFacts]
    pins: list[Pin]


def is_leaf(module: nn.Module) -> bool:
    kind, name = type(module), full_name(type(module))
    known = name.startswith("torch.nn.") or name in RECOMPUTABLE or name in NORMS
    return known and kind not in _OPEN


def trace(root: nn.Module) -> Trace:
    """What `root`'s plain `forward` does with one tensor, in the state that it is in."""
    return _Tracer(root).run()


class _Value(fx.Proxy):
    """A proxy that refuses the questions which `fx.Proxy` answers wrongly."""

    tracer: "_Tracer"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this. So does torch's C++, which must never be told `Tensor`."""
        if not self.tracer.watcher.is_testing_type(sys._getframe(1)):
            return _Value
        if not self.node.meta["tensor"]:
            raise Untraceable("tests the type of a result")
        return Tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        record = self.tracer.create_proxy
        if name.startswith(("_", "grad")) or not hasattr(Tensor, name):
            raise Untraceable(f"reads a tensor's `{name}`")
        if callable(getattr(Tensor, name)):
            return lambda *args, **kwargs: record("call_method", name, (self, *args), kwargs)
        return record("call_function", getattr, (self, name), {})

    def _refuse(self, *_: object) -> NoReturn:
        if self.node.target is getattr and self.node.args[1] == "requires_grad":
            raise Untraceable("branches on `requires_grad`, as checkpointing of its own does")
        raise Untraceable("branches on a tensor, or takes a Python value from one")

    __bool__ = __int__ = __float__ = __index__ = __len__ = __str__ = __format__ = _refuse


def _record_in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *others: x.tracer.create_proxy("call_function", function, (x, *others), {})


# `fx.Proxy` records `x += y` as `x + y`, which loses the write.
for _name in "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor setitem".split():  # noqa: SIM905
    setattr(_Value, f"__{_name}__", _record_in_place(getattr(operator, _name)))


class _OnlyProxies(TorchFunctionMode):
    """A call with no proxy in it would be made once, and its result would pass for a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(isinstance(each, fx.Proxy) for each in tree_leaves((args, kwargs))):
            raise Untraceable(f"calls `{func.__name__}` on none of its input")
        return func(*args, **(kwargs or {}))


class _Tracer(GraphAppendingTracer):
    def __init__(self, root: nn.Module) -> None:
        super().__init__(fx.Graph())
        self.watcher = Watcher()
        self._modules: list[nn.Module] = []
        self._paths: list[str] = []
        self._places: list[tuple[int, str, int]] = []
        self._twins: dict[int, nn.Module] = {}
        self._indices: dict[int, int] = {}
        self._causes: dict[int, str] = {}
        self._inlined: set[int] = set()
        self._stand_ins = StandIns(self.watcher)
        self._reads: list[tuple[int, str]] = []  # A module's index, and an attribute's name.
        # By module: the attributes that the graph rests on, and those that led to a refusal.
        self._read: dict[int, set[str]] = defaultdict(set)
        self._tried: dict[int, set[str]] = defaultdict(set)
        self._add(root, -1, "")

    def _add(self, module: nn.Module, parent: int, name: str) -> nn.Module:
        index = len(self._modules)
        first = self._indices.setdefault(id(module), index)
        self._modules.append(module)
        self._paths.append(f"{self._paths[parent]}.{name}" if parent > 0 else name)
        self._places.append((parent, name, first))
        if first == index:
            children = {
                name: None if child is None else self._add(child, index, name)
                for name, child in module._modules.items()
            }
            on_call = functools.partial(self._call, index)
            self._twins[index] = self._stand_ins.make(
                module, children, on_call, lambda name: self._reads.append((index, name))
            )
        return self._twins.get(first, nn.Module()) if first < index else self._twins[index]

    def run(self) -> Trace:
        x = self.create_proxy("placeholder", "x", (), {})
        x.node.meta["tensor"] = True
        with _OnlyProxies(), self.watcher.watching():
            result, cause = self._attempt(0, (x,), {})
        if cause:
            self._causes = {0: cause} | self._causes
        for owner, name in self._reads:
            self._read[owner].add(name)
        members = self.watcher.members()
        facts = [self._facts(index, members) for index in range(len(self._modules))]
        pins = self.watcher.pins()
        graph = None if cause else self.graph
        tree = (self._modules, self._paths, self._causes, self._inlined)
        self._modules = []  # The stand-ins and this tracer form a cycle, which must hold no tensor.
        return Trace(graph, result, *tree, facts, pins)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        node.meta["tensor"] = gives_tensor(node)
        return _Value(node, self)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        dropout = dropout_of(target, args, kwargs)
        if dropout and not dropout.rate:
            return args[0]
        args, kwargs = map_aggregate((args, kwargs), _as_argument)
        return self.proxy(self.graph.create_node(kind, target, args, kwargs))

    def _call(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        module = self._modules[index]
        if is_leaf(module):
            name = full_name(type(module))
            known = name in RECOMPUTABLE or name in NORMS
            if any(is_hooked(m) or not is_unpatched_class(type(m)) for m in module.modules()):
                self._causes[index] = _HOOKED
            elif any(not is_leaf(m) and type(m) not in _OPEN for m in module.modules()):
                self._causes[index] = "holds modules that memdense does not trace"
            tensor = known and not getattr(module, "return_indices", False)
            return self._record(index, args, kwargs, tensor)
        if isinstance(module, torch.jit.ScriptModule):
            self._causes[index] = "is TorchScript"
            return self._record(index, args, kwargs, tensor=False)
        if isinstance(module, Efficient) and module._holds == "features":
            self._causes[index] = "is fused on its own"
            return self._record(index, args, kwargs, tensor=True)

        last, given = next(iter(reversed(self.graph.nodes))), _layout(args, kwargs)
        earlier = len(self._causes)
        result, cause = self._attempt(index, args, kwargs)
        # A block of a known class needs no trace to fuse whatever it can.
        if isinstance(module, Efficient) and len(self._causes) > earlier:
            cause = cause or "is fused on its own"
        if not (cause or is_hooked(module) or has_own_call(type(module))):
            self._inlined.add(index)
            return result
        # The module has to be called. Its caller must not depend on its editing a list for it.
        lists = any(not isinstance(each, fx.Proxy) for each in (*args, *kwargs.values()))
        if _layout(args, kwargs) != given or (lists and result is None):
            self._causes[index] = cause or _HOOKED
            raise Untraceable(f"hands a list to {self._paths[index]}, which {self._causes[index]}")
        tensor = isinstance(result, fx.Proxy) and result.node.meta["tensor"]
        while (node := next(iter(reversed(self.graph.nodes)))) is not last:
            self.graph.erase_node(node)
        self._causes[index] = cause or _HOOKED
        hide_attributes(self._twins[index])
        return self._record(index, args, kwargs, tensor)

    def _attempt(self, index: int, args: Any, kwargs: Any) -> tuple[Any, str | None]:
        """The result of a module's `forward`, or why it has none."""
        twin, earlier = self._twins[index], len(self._reads)
        try:
            forward = plain_forward(type(twin), entered=index == 0)
            if not self.watcher.admit(forward):
                raise Untraceable("has a forward that is no Python function")
            result = forward(twin, *args, **kwargs)
            if index == 0:
                map_aggregate(result, _as_argument)
            return result, None
        except Untraceable as refusal:
            cause: str = refusal.args[0]
        except Exception as error:
            cause = f"cannot be traced ({type(error).__name__}: {str(error)[:80]})"
        finally:
            self.watcher.resume()
        for owner, name in self._reads[earlier:]:
            self._tried[owner].add(name)
        del self._reads[earlier:]
        return None, cause

    def _record(self, index: int, args: Any, kwargs: Any, tensor: bool) -> Any:
        result = self.create_proxy("call_module", str(index), args, kwargs)
        result.node.meta["tensor"] = tensor
        return result

    def _facts(self, index: int, members: set[str]) -> ModuleFacts:
        module = self._modules[index]
        # A refusal is looked at again when a flag changes, but not for each tick of a counter.
        flags = {n for n in self._tried[index] if type(vars(module).get(n)) is bool}
        names = (self._read[index] | flags).difference(module._modules.keys())
        if not is_leaf(module):  # An instance may come to override what its class has.
            names |= {name for name in members if hasattr(type(module), name)}
        return ModuleFacts(
            *self._places[index],
            type(module),
            is_hooked(module),
            tuple(module._modules.keys()),
            tuple((name, frozen_attribute(module, name)) for name in sorted(names)),
        )


def _as_argument(value: object) -> Any:
    if isinstance(value, fx.Proxy):
        return value.node
    if not is_constant(value):
        raise Untraceable(f"makes a {type(value).__name__} in its forward")
    return value


def _layout(args: Any, kwargs: Any) -> object:
    return map_aggregate((args, kwargs), id)
