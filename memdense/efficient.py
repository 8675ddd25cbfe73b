"""The plain containers, with a `forward` that hands what it can to the engine.

Whatever the planner declines runs as ordinary modules, so hooks and edits always take effect.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format

from .engine.guards import runs_eagerly
from .engine.ops.backends import Backend, FallbackWarning
from .engine.part import Part
from .engine.plan import Named, Unfusable, plan_stage, plan_stem
from .features import Features, check_input
from .layers import Chain, DenseBlock, Transition
from .stock import is_stock

_STEM_LENGTH = 4
# Typed here because TorchScript rejects a `Literal` annotation in a class body.
_DEFAULT_BACKEND: Backend = "auto"


class EfficientBlock(DenseBlock):
    backend = _DEFAULT_BACKEND

    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a bare test)
            if not torch.compiler.is_exporting():
                return _run_alone(self, init_features)
        return self._call_children(init_features)


class _EfficientChain(Chain):
    backend = _DEFAULT_BACKEND

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            item.backend = self.backend
        return item


class EfficientTransition(_EfficientChain, Transition):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not torch.compiler.is_exporting():
                return _run_alone(self, input)
        return self._call_children(input)


class EfficientFeatures(_EfficientChain, Features):
    """Fuses the stem, and each block with its transition, and calls the other children."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not torch.compiler.is_exporting():
                return _run_features(self, input)
        return self._call_children(input)


# `torch.compile` leaves the engine to run eagerly, which keeps its memory saving.
@torch._disable_dynamo
def _run_alone(module: EfficientBlock | EfficientTransition, x: Tensor) -> Tensor:
    if not runs_eagerly(x):
        part = None
    elif isinstance(module, EfficientBlock):
        part = _plan_or_warn("a dense block", lambda: plan_stage(module, None, x))
    else:
        part = _plan_or_warn("a transition", lambda: plan_stage(None, module, x))
    return part.run_alone(x, module.backend) if part else module._call_children(x)


@torch._disable_dynamo
def _run_features(features: EfficientFeatures, x: Tensor) -> Tensor:
    check_input(features, x)
    children: list[Named] = list(features._modules.items())
    while children:
        # Fused parts hand each other channels-last tensors; everything else gets the plain layout.
        layout = None
        while fused := _leading_part(children, x, features.backend):
            part, backend, length = fused
            layout = part.plain_format(layout or suggest_memory_format(x))
            x = part.run(x, backend)
            del children[:length]
        if layout:
            x = x.contiguous(memory_format=layout)
        if children:
            _, child = children.pop(0)
            assert child is not None
            x = child(x)
    return x


def _leading_part(
    children: Sequence[Named], x: Tensor, stem_backend: Backend
) -> tuple[Part, Backend, int] | None:
    """The part that `children` start with, its back end, and how many of them it covers."""
    if not children or not runs_eagerly(x):
        return None
    modules = [module for _, module in children[:_STEM_LENGTH]]
    first = modules[0]
    if type(first) is EfficientBlock and is_stock(first):
        after = modules[1] if len(modules) > 1 else None
        if type(after) is not EfficientTransition or not is_stock(after):
            after = None
        # On a refusal the two are called in turn, and the one at fault gives its reason.
        with suppress(Unfusable):
            return plan_stage(first, after, x), first.backend, 1 if after is None else 2
    elif (
        len(modules) == _STEM_LENGTH
        and isinstance(first, nn.Conv2d)
        and isinstance(modules[-1], nn.MaxPool2d)
    ):
        part = _plan_or_warn("the stem", lambda: plan_stem(children[:_STEM_LENGTH], x))
        return (part, stem_backend, _STEM_LENGTH) if part else None
    return None


def _plan_or_warn(what: str, plan: Callable[[], Part]) -> Part | None:
    try:
        return plan()
    except Unfusable as reason:
        if torch.is_grad_enabled():
            warnings.warn(
                f"memdense runs {what} as ordinary modules, with the same results but the plain "
                f"model's memory, for as long as {reason}",
                FallbackWarning,
                stacklevel=2,
            )
        return None
