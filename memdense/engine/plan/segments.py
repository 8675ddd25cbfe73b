"""A segment is what the planner takes at a time: the stem, a layer, a transition, or any module."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch.nn.functional as F
from torch import Tensor, nn

from ..._utils.arguments import require_choice
from ..._utils.dimensions import BatchNorm, Conv
from ..._utils.hooks import PatchChecker, has_patched_helpers
from ..ops.backends.select import Backend
from .keep_policy import Recompute
from .known import LAYERS, full_name
from .reason import FallbackReason, Unfusable, patched, require, wrong_class

Named = tuple[str, nn.Module]
Graphs = Literal["auto", "never"]
Role = Literal["stem", "layer", "transition", "norm", "pooling", "other"]

# By the number of axes that a dropped channel has.
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class DropoutSpec(NamedTuple):
    rate: float = 0.0  # 0 in eval mode.
    axes: int | None = None  # If whole channels go: how many axes each is taken to have.

    def apply(self, x: Tensor) -> Tensor:
        function = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)[self.axes or 0]
        return function(x, self.rate) if self.rate else x


_NO_DROPOUT = DropoutSpec()


_CHOICES = tuple(map(get_args, (Backend, Recompute, Graphs)))


class EngineOptions(NamedTuple):
    backend: Backend
    recompute: Recompute
    graphs: Graphs

    def check(self) -> None:
        for name, value, choices in zip(self._fields, self, _CHOICES, strict=True):
            require_choice(name, value, choices)


class Segment(NamedTuple):
    role: Role
    # The index of its last module in the container that was called, then a layer's in its block.
    position: tuple[int, ...]
    options: EngineOptions
    prefix: str  # Of the names in `calls` and `reason`.
    # The leaf modules that it calls, in order. None for a layer of an unknown or patched class.
    calls: Sequence[Named] | None
    reason: FallbackReason | None = None  # Why it is not fused, once that is known.
    # The rest is for dense layers.
    layer: nn.Module | None = None  # None if it was traced: `calls` then say all that it does.
    dropout: DropoutSpec = _NO_DROPOUT
    takes_list: bool = (
        False  # Whether it takes the block's maps as a list, and returns only its own.
    )
    opens_block: bool = False
    prepends: bool = False  # Whether its new channels come before its input.
    reads_copy: bool = False  # Whether what it reads is not what the later layers read.

    def modules(self) -> list[nn.Module]:
        """The modules that the plain container would call."""
        return [module for _, module in self.calls or ()] if self.layer is None else [self.layer]

    def blocked_by(self, reason: FallbackReason) -> "Segment":
        """With `reason`, unless it has one already."""
        return self if self.reason else self._replace(reason=reason)


def layer_segments(
    block: nn.Module, position: tuple[int, ...], prefix: str, options: EngineOptions
) -> list[Segment]:
    """One for each layer of a dense block."""
    takes_list, checker = isinstance(block, nn.ModuleDict), PatchChecker()
    segments: list[Segment] = []
    for name, layer in block._modules.items():
        assert layer is not None
        own, calls, dropout, reason = f"{prefix}{name}.", None, _NO_DROPOUT, None
        try:
            calls, dropout = _open_layer(layer, takes_list, checker)
        except Unfusable as refusal:
            reason = refusal.args[0].under(own)
        if reason and takes_list:
            # A hooked layer may ask for earlier outputs' gradients, so don't fuse those layers.
            segments = [segment.blocked_by(reason) for segment in segments]
        fields = (options, own, calls, reason, layer, dropout, takes_list, not segments)
        segments.append(Segment("layer", (*position, len(segments)), *fields))
    return segments


def stem_segments(calls: Sequence[Named], prefix: str, options: EngineOptions) -> list[Segment]:
    """One for each convolution with what follows it. A deep stem has several."""
    spans: list[list[Named]] = []
    for call in calls:
        if not spans or isinstance(call[1], Conv):
            spans.append([])
        spans[-1].append(call)
    segments, count = [], 0
    for span in spans:
        count += len(span)
        # Fusing would save nothing on a lone convolution, or on preprocessing without one.
        inner = (each for _, module in span for each in module.modules())
        stem = len(span) > 1 and any(isinstance(each, Conv) for each in inner)
        segments.append(Segment("stem" if stem else "other", (count - 1,), options, prefix, span))
    return segments


def lone_segment(
    call: Named, position: tuple[int, ...], prefix: str, options: EngineOptions
) -> Segment:
    """A BatchNorm is fused too: in eval mode, torch's backward reads stats that may have moved."""
    norm = isinstance(call[1], (*get_args(BatchNorm), nn.SyncBatchNorm))
    return Segment("norm" if norm else "other", position, options, prefix, [call])


def _open_layer(
    layer: Any, takes_list: bool, checker: PatchChecker
) -> tuple[list[Named], DropoutSpec]:
    kind = LAYERS.get(full_name(type(layer)))
    if kind is None or kind.concatenates == takes_list:
        raise Unfusable(wrong_class("", layer, "dense layer that memdense knows"))
    if not checker.is_unpatched(layer) or has_patched_helpers(layer):
        raise Unfusable(patched("", layer))
    if kind.holder:
        return _open_holder(kind.holder, layer._modules.get(kind.holder), checker)
    children = layer._modules
    calls = [(name, children.get(name)) for name in kind.calls or children]
    for name, module in calls:
        if module is None:
            raise Unfusable(FallbackReason(name, "is not a module"))
    require(layer.drop_rate <= 1, "", "has a drop_rate above 1")
    return calls, DropoutSpec(max(float(layer.drop_rate), 0.0)) if layer.training else _NO_DROPOUT


def _open_holder(name: str, holder: Any, checker: PatchChecker) -> tuple[list[Named], DropoutSpec]:
    if type(holder) is not nn.Sequential:
        raise Unfusable(wrong_class(name, holder, "Sequential"))
    if not checker.is_unpatched(holder):
        raise Unfusable(patched(name, holder))
    calls = [(f"{name}.{child}", module) for child, module in holder._modules.items()]
    last: Any = calls[-1][1] if calls else None
    if type(last) not in _DROPOUTS or not checker.is_unpatched(last):
        return calls, _NO_DROPOUT
    rate = float(last.p) if last.training else 0.0
    return calls[:-1], DropoutSpec(rate, _DROPOUTS.index(type(last)) or None)
