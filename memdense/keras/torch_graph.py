"""Reading a torch model as a graph of torch's own modules and concatenations.

The model's `forward` is traced, not assumed, so a subclass or another library's DenseNet is read as
what it computes.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..stock import Inspector, has_hooks
from .counterparts import Unmatched
from .torch_trial import left_unchanged

_TIMM_NORM = "timm.layers.norm_act.BatchNormAct2d"

# Each takes the arguments that follow the function's input.
_MODULE_FOR: dict[object, Callable[..., nn.Module]] = {
    "clone": nn.Identity,
    F.relu: nn.ReLU,
    F.dropout: lambda p, training, inplace: nn.Dropout(p, inplace).train(training),
    F.adaptive_avg_pool1d: nn.AdaptiveAvgPool1d,
    F.adaptive_avg_pool2d: nn.AdaptiveAvgPool2d,
    F.adaptive_avg_pool3d: nn.AdaptiveAvgPool3d,
    **dict.fromkeys(("relu", torch.relu), nn.ReLU),
    **dict.fromkeys(("sigmoid", torch.sigmoid), nn.Sigmoid),
    **dict.fromkeys(
        ("flatten", torch.flatten), lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim)
    ),
}


class Call(NamedTuple):
    """A module applied to one input or, with no module, the concatenation of several."""

    path: str
    module: nn.Module | None
    inputs: tuple[int, ...]
    """0 is the model's input, and n is the result of the nth call."""


def refusal(path: str, what: str, reason: object) -> ValueError:
    return ValueError(f"to_keras cannot reproduce {path or 'the model'} ({what}): {reason}")


def calls_of(model: nn.Module) -> list[Call]:
    """What `model` does to its input, in order. The last call gives the output."""
    for path, module in model.named_modules():
        kind = type(module).__name__
        if has_hooks(module):
            raise refusal(path, kind, "it has a hook, or a global one is registered")
        if any(t.is_meta for t in (*module.parameters(False), *module.buffers(False))):
            raise refusal(path, kind, "it is on the meta device, and has no values")
    source, *nodes, output = _trace(model).nodes
    if not nodes or output.args[0] is not nodes[-1]:
        raise refusal("", type(model).__name__, "it must return one tensor, the last that it makes")
    calls: list[Call] = []
    inspector = Inspector()
    numbers, trains = {source: 0}, False
    for node in nodes:
        path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
        try:
            if node.target is torch.cat:
                parts = _concatenated(*node.args, **node.kwargs)
                calls.append(Call(path, None, tuple(numbers[part] for part in parts)))
            else:
                modules = _modules_of(node, model)
                if node.op != "call_module":
                    path = f"{path}.{_name_of(node.target)}".lstrip(".")
                number = numbers[node.all_input_nodes[0]]
                for suffix, module in modules.items():
                    if not inspector.is_stock(module):
                        raise refusal(
                            path + suffix, type(module).__name__, "its forward has been replaced"
                        )
                    calls.append(Call(path + suffix, module, (number,)))
                    number = len(calls)
                    trains |= any(parameter.requires_grad for parameter in module.parameters())
            if trains and not node.meta["grad_enabled"]:
                raise Unmatched(
                    "it runs under torch.no_grad(), and Keras would train through it; call "
                    "requires_grad_(False) on it and on the modules before it"
                )
        except Unmatched as reason:
            called = type(model.get_submodule(path)) if node.op == "call_module" else node.target
            raise refusal(path, _name_of(called), reason) from None
        numbers[node] = len(calls)
    return calls


def replay(calls: list[Call], x: Tensor) -> Tensor:
    """What the calls give when none can change another's result, as in Keras."""
    results = [x]
    for call in calls:
        joined = torch.cat([results[number] for number in call.inputs], 1)  # Always a copy.
        results.append(joined if call.module is None else call.module(joined))
    return results[-1]


def _trace(model: nn.Module) -> fx.Graph:
    tracer = _Tracer()
    try:
        with left_unchanged(model), torch.enable_grad():
            graph = tracer.trace(model)
    except Exception as error:  # A forward that meets a proxy can raise nearly anything.
        path, kind = next(reversed(tracer.module_stack.values()), ("", type(model)))
        raise refusal(path, kind.__name__, f"its forward cannot be traced ({error})") from error
    for node in graph.nodes:
        _respell_flatten(node)
    for node in reversed(graph.nodes):
        if node.target in ("size", getattr, operator.getitem) and not node.users:
            graph.erase_node(node)
    return graph


def _respell_flatten(node: fx.Node) -> None:
    """`x.view(x.size(0), -1)` is `x.flatten(1)`."""
    if node.op == "call_method" and node.target in ("view", "reshape"):
        match node.args:
            case (x, fx.Node() as size, -1) | (x, (fx.Node() as size, -1)) if _is_batch_size(size):
                node.target, node.args = "flatten", (x, 1)


def _is_batch_size(node: fx.Node) -> bool:
    match node.target, node.args:
        case "size", (_, 0):
            return True
        case operator.getitem, (fx.Node(target="size") | fx.Node(args=(_, "shape")), 0):
            return True
    return False


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        # An Identity must vanish, or it would hide who else reads an in-place module's input.
        if type(m) is nn.Identity:
            return False
        # Tracing into a subclass of BatchNorm would move its statistics.
        is_norm = isinstance(m, nn.modules.batchnorm._BatchNorm)
        return is_norm or super().is_leaf_module(m, module_qualified_name)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["grad_enabled"] = torch.is_grad_enabled()
        return node

    def to_bool(self, obj: fx.Proxy) -> bool:
        # torchvision and timm ask this to decide on checkpointing, which changes no result.
        if obj.node.target is getattr and obj.node.args[1] == "requires_grad":
            self.graph.erase_node(obj.node)
            return False
        return super().to_bool(obj)


def _concatenated(tensors: Any, dim: Any = 0) -> Any:
    if dim != 1 or isinstance(tensors, fx.Node):
        raise Unmatched("only a list of tensors joined along the channels is supported")
    return tensors


def _modules_of(node: fx.Node, model: nn.Module) -> dict[str, nn.Module]:
    """The modules that do what `node` does, each under the rest of its path."""
    if node.op == "call_module":
        module = model.get_submodule(str(node.target))
    elif node.op in ("call_function", "call_method") and node.target in _MODULE_FOR:
        if node.all_input_nodes != list(node.args[:1]):
            raise Unmatched("its arguments must be one tensor and then constants")
        module = _MODULE_FOR[node.target](*node.args[1:], **node.kwargs)
    else:
        raise Unmatched("this step of its forward is not supported")
    if getattr(module, "inplace", False) and len(node.all_input_nodes[0].users) > 1:
        raise Unmatched("it changes in place a tensor that another step also uses")
    if f"{type(module).__module__}.{type(module).__name__}" != _TIMM_NORM:
        return {"": module}
    # It is a BatchNorm2d that then calls these two children.
    norm = nn.BatchNorm2d.__new__(nn.BatchNorm2d)
    vars(norm).update(vars(module))
    return {"": norm, ".drop": module.get_submodule("drop"), ".act": module.get_submodule("act")}


def _name_of(target: object) -> str:
    return str(getattr(target, "__name__", target))
