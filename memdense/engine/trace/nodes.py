"""What a node of a traced graph computes, however the code spelt it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ..plan.segments import DropoutSpec

CATS = (torch.cat, torch.concat, torch.concatenate)
# By the number of axes that a dropped channel has.
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_ACTIVATIONS = "CELU ELU GELU Hardswish Hardtanh Mish ReLU ReLU6 SELU SiLU Softplus"
# Each class takes the arguments that its function takes after the input.
_MODULES: dict[object, Callable[..., nn.Module]] = {
    **{getattr(F, name.lower()): getattr(nn, name) for name in _ACTIVATIONS.split()},
    **{
        getattr(F, f"{name.lower()}_pool{axes}d"): getattr(nn, f"{name}Pool{axes}d")
        for name in ("Avg", "Max")
        for axes in (1, 2, 3)
    },
    F.leaky_relu: nn.LeakyReLU,
    **dict.fromkeys((torch.relu, "relu"), nn.ReLU),
    **dict.fromkeys((torch.relu_, "relu_"), lambda: nn.ReLU(inplace=True)),
    **dict.fromkeys((torch.tanh, "tanh"), nn.Tanh),
    **dict.fromkeys((torch.sigmoid, "sigmoid"), nn.Sigmoid),
}


def sole_input(node: fx.Node) -> fx.Node | None:
    """The first argument, if no other one is computed."""
    nodes: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), nodes.append)
    return nodes[0] if len(nodes) == 1 and node.args and node.args[0] is nodes[0] else None


def concatenated(node: fx.Node) -> tuple[fx.Node, ...] | None:
    """The parts, if `node` joins them along the channels."""
    if node.op != "call_function" or node.target not in CATS:
        return None
    by_name = [node.kwargs[name] for name in ("tensors", "dim", "axis") if name in node.kwargs]
    arguments = [*node.args, *by_name]
    parts, *axis = arguments
    if axis != [1] or len(by_name) < len(node.kwargs):
        return None
    nodes = isinstance(parts, list | tuple) and all(isinstance(p, fx.Node) for p in parts)
    return tuple(parts) if nodes else None  # type: ignore[arg-type]


def dropout_of(target: object, args: Any, kwargs: Any) -> DropoutSpec | None:
    """torch hands these functions' options over by name."""
    if target not in _DROPOUTS or len(args) != 1:
        return None
    rate, training = kwargs.get("p"), kwargs.get("training")
    if not (isinstance(rate, int | float) and isinstance(training, int) and 0 <= rate <= 1):
        return None
    return DropoutSpec(float(rate) if training else 0.0, _DROPOUTS.index(target) or None)


def as_module(node: fx.Node) -> nn.Module | None:
    """A new module that computes what a call such as `F.relu(x)` does."""
    if node.op == "call_module" or node.target not in _MODULES or not sole_input(node):
        return None
    options = [*node.args[1:], *node.kwargs.values()]
    # An empty stride means the window's to a function only.
    if "out" in node.kwargs or any(option in ((), []) for option in options):
        return None
    return _MODULES[node.target](*node.args[1:], **node.kwargs)


def gives_tensor(node: fx.Node) -> bool:
    known = node.target in _MODULES or node.target in CATS or node.target in _DROPOUTS
    return known and node.op != "call_module" and not node.kwargs.get("return_indices")
