"""The `forward` of every efficient container, which is the way into the engine.

Whatever the planner declines runs as ordinary modules, so hooks and edits always take effect.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from ..._utils.torch_private import copy_to_script_wrapper
from ...features import Features, check_input
from ..plan.container import (
    Efficient,
    configure,
    options_of,
    reason_in_class,
    segments_of,
    settings_of,
)
from ..plan.guards import is_transformed, reason_in_call
from ..plan.reason import FallbackReason
from ..plan.sync import ranks_disagree, sync_groups_within
from .loop import run_segments
from .observer import observations
from .plan_cache import ATTRIBUTE, PlanCache, cache_for, call_modes, stored_plans


class KeepsPlans(nn.Module):
    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop(ATTRIBUTE, None)
        return state

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """`to`, `cpu`, `half` and the like come here. `model.cpu()` has to free the GPU at once."""
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        if stored := stored_plans(self):
            stored.drop_outdated(self)
        return self


class _KnownContainer(KeepsPlans, Efficient):
    if TYPE_CHECKING:

        def _call_children(self, x: Tensor) -> Tensor:
            """The plain `forward`, for TorchScript, which has no `super()`."""


class EfficientDict(_KnownContainer):
    """For a block that is a ModuleDict. The argument has torchvision's name."""

    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _enter_engine(self, init_features)
        return self._call_children(init_features)


class EfficientSequence(_KnownContainer):
    """For a block, a transition or `features` that is a Sequential."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _enter_engine(self, input)
        return self._call_children(input)

    @copy_to_script_wrapper
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)  # type: ignore[misc]
        if isinstance(index, slice):
            configure(item, self._prefix, options_of(self), self._warned)
        return item


def _enter_engine(container: Efficient, x: Tensor) -> Tensor:
    transformed = is_transformed(x) or not container._modules
    cache = None if transformed else cache_for(container, x.device)
    plain: Callable[[Tensor], Tensor] = super(Efficient, container).forward
    if isinstance(container, Features):
        plain = container._call_children
        if cache is None:
            check_input(container, x)
        else:
            key = (x.shape, x.dtype, x.device, call_modes(x.device))
            cache.get(key, lambda: check_input(container, x))
    if transformed or declines(container, x, cache, reason_in_class(container, container._prefix)):
        return plain(x)
    segments = cache.segments if cache else segments_of(container, container._prefix)
    return run_segments(container, segments, x, cache, container._warned)


def declines(
    container: nn.Module, x: Tensor, cache: PlanCache | None, reason: FallbackReason | None
) -> bool:
    """Whether the plain `forward` has to run: for `reason`, or for what other ranks say."""
    if groups := sync_groups_within(container, None if cache is None else cache.sync_norms):
        reason = ranks_disagree(container, x, reason or reason_in_call(x), groups) or reason
    if reason and x.numel() > 0 and torch.is_grad_enabled():
        settings_of(container)[2].report(*reason, "ordinary")
    if reason and (seen := observations()):
        seen.refusals[container] = reason
    return reason is not None or (x.numel() == 0 and not groups)
