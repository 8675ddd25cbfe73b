"""The plain containers, with a `forward` that hands what it can to the engine.

Whatever the planner declines runs as ordinary modules, so hooks and edits always take effect.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .arguments import require_choice
from .engine.guards import can_fuse, runs_while_tracing
from .engine.ops.backends import Backend, FallbackWarning
from .engine.part import Part, run_parts
from .engine.plan import Named, input_outline, plan_stage, plan_stem
from .engine.reader import Unfusable
from .engine.recompute import RECOMPUTE_MODES, Recompute, choose_kept
from .engine.schedules.base import Outline
from .features import Features, check_input
from .layers import Chain, DenseBlock, Transition
from .stock import is_stock

_STEM_LENGTH = 4
# Typed here because TorchScript rejects a `Literal` annotation in a class body.
_DEFAULT_BACKEND: Backend = "auto"
_DEFAULT_RECOMPUTE: Recompute = "auto"


class EfficientBlock(DenseBlock):
    backend = _DEFAULT_BACKEND
    recompute = _DEFAULT_RECOMPUTE

    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _run_alone(self, init_features)
        return self._call_children(init_features)


class _EfficientChain(Chain):
    backend = _DEFAULT_BACKEND
    recompute = _DEFAULT_RECOMPUTE

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            item.backend, item.recompute = self.backend, self.recompute
        return item


class EfficientTransition(_EfficientChain, Transition):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _run_alone(self, input)
        return self._call_children(input)


class EfficientFeatures(_EfficientChain, Features):
    """Fuses the stem, and each block with its transition, and calls the other children."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _run_features(self, input)
        return self._call_children(input)


def _recompute(module: EfficientBlock | _EfficientChain) -> Recompute:
    """Users may set it at any time."""
    require_choice("recompute", module.recompute, RECOMPUTE_MODES)
    return module.recompute


def _run_alone(module: EfficientBlock | EfficientTransition, x: Tensor) -> Tensor:
    if not can_fuse(x):
        return module._call_children(x)
    is_block = isinstance(module, EfficientBlock)
    block, transition = (module, None) if is_block else (None, module)
    try:
        part = plan_stage(block, transition, input_outline(x), module.backend)
    except Unfusable as reason:
        _warn("a dense block" if is_block else "a transition", reason.args[0])
        return module._call_children(x)
    choose_kept([part], [_recompute(module)], x.requires_grad)
    return run_parts([part], x)


def _run_features(features: EfficientFeatures, x: Tensor) -> Tensor:
    check_input(features, x)
    children: list[Named] = list(features._modules.items())
    while children:
        parts: list[Part] = []
        modes: list[Recompute] = []
        # All that can be fused from here on is planned first, so as to share out the memory.
        outline = input_outline(x) if can_fuse(x) else None
        while outline and (fused := _leading_part(children, outline, features)):
            part, owner, length = fused
            parts.append(part)
            modes.append(_recompute(owner))
            children, outline = children[length:], part.output()
        if parts:
            choose_kept(parts, modes, x.requires_grad)
            x = run_parts(parts, x)
        if children:
            _, child = children.pop(0)
            assert child is not None
            x = child(x)
    return x


def _leading_part(
    children: Sequence[Named], x: Outline, features: EfficientFeatures
) -> tuple[Part, EfficientBlock | EfficientFeatures, int] | None:
    """The part that `children` start with, whose settings it takes, and how many it covers."""
    modules = [module for _, module in children[:_STEM_LENGTH]]
    first = modules[0] if modules else None
    if type(first) is EfficientBlock and is_stock(first):
        after = modules[1] if len(modules) > 1 else None
        if type(after) is not EfficientTransition or not is_stock(after):
            after = None
        try:
            return plan_stage(first, after, x, first.backend), first, 1 if after is None else 2
        except Unfusable:
            return None  # The two are called in turn, and the one at fault gives its reason.
    if (
        len(modules) == _STEM_LENGTH
        and isinstance(first, nn.Conv2d)
        and isinstance(modules[-1], nn.MaxPool2d)
    ):
        try:
            return plan_stem(children[:_STEM_LENGTH], x, features.backend), features, _STEM_LENGTH
        except Unfusable as reason:
            _warn("the stem", reason.args[0])
    return None


@runs_while_tracing
def _warn(what: str, reason: str) -> None:
    if torch.is_grad_enabled():
        warnings.warn(
            f"memdense runs {what} as ordinary modules, with the same results but the plain "
            f"model's memory, for as long as {reason}",
            FallbackWarning,
            stacklevel=2,
        )
