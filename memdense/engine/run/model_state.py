"""Running trial steps on a user's model without changing it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .plan_cache import ATTRIBUTE


@contextmanager
def state_preserved(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Give `model` copies of its parameters and buffers, with no gradients, until the end.

    Modes, attributes and torch's random state are put back too. A copy of the whole model would
    not do: some cannot be copied, and a wrapped `forward` would go on calling the original.
    """
    modules = [(module, module.training, dict(vars(module))) for module in model.modules()]
    tables: list[Any] = [t for m in model.modules() for t in (m._parameters, m._buffers)]
    originals = [(table, name, tensor) for table in tables for name, tensor in table.items()]
    copies: dict[int, Any] = {}  # Keeps tied weights tied.
    # A model may also reach a parameter through a plain list, and so give it a gradient.
    grads = {parameter: parameter.grad for parameter in model.parameters() if parameter.is_leaf}
    try:
        for module in model.modules():  # The model's own plans and graphs wait for its return.
            vars(module).pop(ATTRIBUTE, None)
        for parameter in grads:
            parameter.grad = None
        for table, name, tensor in originals:
            if tensor is not None:
                leaf = tensor if tensor.is_leaf else tensor.detach()
                table[name] = copy.deepcopy(leaf, copies)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for table, name, tensor in originals:
            table[name] = tensor
        for parameter, grad in grads.items():
            parameter.grad = grad
        for module, training, attributes in modules:
            vars(module).clear()
            vars(module).update(attributes)
            module.training = training  # TorchScript keeps it elsewhere.
