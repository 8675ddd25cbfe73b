"""Reading a torch model as a list of calls to torch's own modules and concatenations.

The model's `forward` is traced, so a subclass or another library's DenseNet is read as what it
computes. The trace is then checked against the model on a small input.
"""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from .._utils.hooks import PatchChecker, has_hooks
from .._utils.torch_private import AnyBatchNorm
from ..engine.run.model_state import state_preserved
from .counterparts import NoCounterpartError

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

_CPU = torch.device("cpu")
_MODULE_ATTRIBUTES = vars(nn.Module()).keys()
_BATCH = 4
_MAX_POSITIONS = 128**3


class TracedCall(NamedTuple):
    """A module applied to one input or, with no module, the concatenation of several."""

    path: str
    module: nn.Module | None
    inputs: tuple[int, ...]
    """0 is the model's input, and n is the result of the nth call."""


def refusal(path: str, what: str, reason: object) -> ValueError:
    return ValueError(f"to_keras cannot reproduce {path or 'the model'} ({what}): {reason}")


def trace_calls(model: nn.Module) -> list[TracedCall]:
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
    calls: list[TracedCall] = []
    inspector = PatchChecker()
    indices, trains = {source: 0}, False
    for node in nodes:
        path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
        try:
            if node.target is torch.cat:
                parts = _concatenated(*node.args, **node.kwargs)
                calls.append(TracedCall(path, None, tuple(indices[part] for part in parts)))
            else:
                modules = _modules_of(node, model)
                if node.op != "call_module":
                    path = f"{path}.{_name_of(node.target)}".lstrip(".")
                index = indices[node.all_input_nodes[0]]
                for suffix, module in modules.items():
                    if not inspector.is_unpatched(module):
                        raise refusal(
                            path + suffix, type(module).__name__, "its forward has been replaced"
                        )
                    calls.append(TracedCall(path + suffix, module, (index,)))
                    index = len(calls)
                    trains |= any(parameter.requires_grad for parameter in module.parameters())
            if trains and not node.meta["grad_enabled"]:
                raise NoCounterpartError(
                    "it runs under torch.no_grad(), and Keras would train through it; call "
                    "requires_grad_(False) on it and on the modules before it"
                )
        except NoCounterpartError as reason:
            called = type(model.get_submodule(path)) if node.op == "call_module" else node.target
            raise refusal(path, _name_of(called), reason) from None
        indices[node] = len(calls)
    return calls


def replay(calls: list[TracedCall], x: Tensor) -> Tensor:
    """Run the calls on copies of their inputs, since no Keras layer works in place."""
    results = [x]
    for call in calls:
        joined = torch.cat([results[index] for index in call.inputs], 1)  # Always a copy.
        results.append(joined if call.module is None else call.module(joined))
    return results[-1]


def _trace(model: nn.Module) -> fx.Graph:
    tracer = _ModuleTracer()
    try:
        with _left_unchanged(model), torch.enable_grad():
            graph = tracer.trace(model)
    except Exception as error:  # A forward that meets a proxy can raise nearly anything.
        path, kind = next(reversed(tracer.module_stack.values()), ("", type(model)))
        raise refusal(path, kind.__name__, f"its forward cannot be traced ({error})") from error
    for node in graph.nodes:
        _rewrite_flatten(node)
    for node in reversed(graph.nodes):
        if node.target in ("size", getattr, operator.getitem) and not node.users:
            graph.erase_node(node)
    return graph


def _rewrite_flatten(node: fx.Node) -> None:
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


class _ModuleTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        # As a leaf, an Identity would hide the other users of an in-place module's input.
        if type(m) is nn.Identity:
            return False
        # Tracing into a subclass of BatchNorm would move its statistics.
        is_norm = isinstance(m, AnyBatchNorm)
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
        raise NoCounterpartError("only a list of tensors joined along the channels is supported")
    return tensors


def _modules_of(node: fx.Node, model: nn.Module) -> dict[str, nn.Module]:
    """The modules that do what `node` does, each with the suffix to add to the node's path."""
    if node.op == "call_module":
        module = model.get_submodule(str(node.target))
    elif node.op in ("call_function", "call_method") and node.target in _MODULE_FOR:
        if node.all_input_nodes != list(node.args[:1]):
            raise NoCounterpartError("its arguments must be one tensor and then constants")
        module = _MODULE_FOR[node.target](*node.args[1:], **node.kwargs)
    else:
        raise NoCounterpartError("this step of its forward is not supported")
    if getattr(module, "inplace", False) and len(node.all_input_nodes[0].users) > 1:
        raise NoCounterpartError("it changes in place a tensor that another step also uses")
    if f"{type(module).__module__}.{type(module).__name__}" != _TIMM_NORM:
        return {"": module}
    # It is a BatchNorm2d that then calls these two children.
    norm = nn.BatchNorm2d.__new__(nn.BatchNorm2d)
    vars(norm).update(vars(module))
    return {"": norm, ".drop": module.get_submodule("drop"), ".act": module.get_submodule("act")}


def _name_of(target: object) -> str:
    return str(getattr(target, "__name__", target))


@contextmanager
def _left_unchanged(model: nn.Module) -> Iterator[None]:
    """As `state_preserved`, and also for lists and dicts in which `forward` collects results."""
    with torch.inference_mode(False), state_preserved(model, _CPU):
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, list | dict) and name not in _MODULE_ATTRIBUTES:
                    vars(module)[name] = value.copy()
        yield


def require_same_result(
    model: nn.Module, traced: Callable[[Tensor], Tensor], channels: int, dims: int
) -> None:
    """A trace misses branches on a tensor's type, and edits that reach a tensor through a view."""
    side = 16
    while True:
        shape = (_BATCH, channels, *[side] * dims)
        try:
            found = _result(model, traced, shape)
            break
        except RuntimeError as error:  # The input is too small.
            side *= 2
            if side**dims > _MAX_POSITIONS:
                raise NoCounterpartError(f"it does not run on a trial input ({error})") from error
    try:
        expected = _result(model, model.forward, shape)
        scale = float(found.nan_to_num().abs().max())
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6 * scale, equal_nan=True)
    except Exception as error:
        raise NoCounterpartError(
            "it computes something else than its trace, as when forward asks whether a value is a "
            "tensor or changes a view in place"
        ) from error


def _result(model: nn.Module, run: Callable[[Tensor], Any], shape: tuple[int, ...]) -> Any:
    """Each run draws the same input and masks, as the random state is put back after it."""
    with _left_unchanged(model), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model.to(_CPU, torch.float64)  # So that rounding cannot pass for a difference.
        with _ContiguousDropoutMasks():
            return run(torch.randn(shape, dtype=torch.float64, device=_CPU))


class _ContiguousDropoutMasks(TorchFunctionMode):
    """Dropout draws its mask in memory order, which may differ between a model and its trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.dropout:
            return func(*args, **kwargs)
        x, *rest = args
        mask = func(x.new_ones(x.shape), *rest, **kwargs)
        return x.mul_(mask) if kwargs.get("inplace") else x * mask
