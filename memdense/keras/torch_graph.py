"""Reading a torch model as a graph of torch's own modules and concatenations.

The model's `forward` is traced, not assumed, so a subclass or another library's DenseNet is read as
what it computes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.modules import module as torch_module

from .counterparts import Unmatched

_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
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
    _refuse_hooks(model)
    try:
        source, *nodes, output = _Tracer().trace(model).nodes
    except fx.proxy.TraceError as error:
        raise refusal("", type(model).__name__, error) from None
    if not nodes or output.args[0] is not nodes[-1]:
        raise refusal("", type(model).__name__, "it must return one tensor, the last that it makes")
    calls: list[Call] = []
    numbers = {source: 0}
    for node in nodes:
        path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
        try:
            if node.target is torch.cat:
                parts = _concatenated(*node.args, **node.kwargs)
                calls.append(Call(path, None, tuple(numbers[part] for part in parts)))
            else:
                modules = _modules_of(node, model)
                if node.op != "call_module":
                    path = f"{path}.{_function_name(node)}".lstrip(".")
                number = numbers[node.all_input_nodes[0]]
                for suffix, module in modules.items():
                    calls.append(Call(path + suffix, module, (number,)))
                    number = len(calls)
        except Unmatched as reason:
            raise refusal(path, _function_name(node), reason) from None
        numbers[node] = len(calls)
    return calls


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        # An Identity must vanish, or it would hide who else reads an in-place module's input.
        if type(m) is nn.Identity:
            return False
        # Tracing into a subclass of BatchNorm would move its statistics.
        is_norm = isinstance(m, nn.modules.batchnorm._BatchNorm)
        return is_norm or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().call_module(m, *args, **kwargs)
        except fx.proxy.TraceError as error:
            raise refusal(self.path_of_module(m), type(m).__name__, error) from None

    def to_bool(self, obj: fx.Proxy) -> bool:
        # torchvision and timm ask this to decide on checkpointing, which changes no result.
        if obj.node.target is getattr and obj.node.args[1] == "requires_grad":
            self.graph.erase_node(obj.node)
            return False
        return super().to_bool(obj)


def _refuse_hooks(model: nn.Module) -> None:
    if any(getattr(torch_module, f"_global_{hooks}") for hooks in _HOOKS):
        raise refusal("", type(model).__name__, "a global module hook is registered")
    for path, module in model.named_modules():
        if any(getattr(module, f"_{hooks}") for hooks in _HOOKS):
            raise refusal(path, type(module).__name__, "it has a hook")
        if replaced := {"forward", "_conv_forward"} & vars(module).keys():
            raise refusal(path, type(module).__name__, f"its {replaced.pop()} has been replaced")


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


def _function_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
