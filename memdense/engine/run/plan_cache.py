"""Keeping a container's plans, and their CUDA graphs, for as long as its modules are not edited."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import nn

from ..._utils.torch_private import has_global_hooks
from ..graphs.policy import GraphHistory
from ..ops.backends.select import is_capturing
from ..plan.container import Efficient, segments_of
from ..plan.snapshot import Snapshot, reason_against_snapshot
from ..plan.sync import sync_norms_within

T = TypeVar("T")

# The container's attribute. Copies and pickles leave it out.
ATTRIBUTE = "_plans"
# Training and evaluation, each with two choices of what is frozen.
_MOST_STATES = 4
# For each state: a checked input and a plan, for each of eight kinds of call.
_MOST_ENTRIES = 16
_MISSING: Any = object()


class PlanCache:
    """What has been worked out for one state of the modules."""

    def __init__(self, container: nn.Module, history: GraphHistory) -> None:
        self.snapshot, self.history = Snapshot(container), history
        self.segments = (
            segments_of(container, container._prefix) if isinstance(container, Efficient) else []
        )
        self.program: Any = None  # A traced module has this in their place.
        self._most_entries = _MOST_ENTRIES
        self.sync_norms = sync_norms_within(container)
        self.entries: dict[Hashable, Any] = {}  # The one that was used last comes last.

    def holds(self, container: nn.Module) -> bool:
        return not has_global_hooks() and self.snapshot.holds(container)

    def start_over(self, program: object, runs: int) -> None:
        """Take up another program, whose segments come in so many `runs`."""
        self.program, self.entries = program, {}
        self._most_entries = _MOST_ENTRIES * max(runs, 1)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        entry: T = self.entries.pop(key, _MISSING)
        if entry is _MISSING:
            entry = make()
        self.entries[key] = entry
        for old in list(self.entries)[: -self._most_entries]:
            self.entries.pop(old, None)
        return entry


class StoredPlans:
    """All that one container has cached."""

    def __init__(self) -> None:
        self.states: list[PlanCache] = []  # The one that was used last comes first.
        self.history = GraphHistory()

    def current(self, container: nn.Module) -> PlanCache | None:
        cache = next((state for state in self.states if state.snapshot.holds(container)), None)
        if cache is None:
            self.drop_outdated(container)
            if reason_against_snapshot(container):
                return None
            cache = PlanCache(container, self.history)
        others = [state for state in self.states if state is not cache]
        self.states = [cache, *others][:_MOST_STATES]
        return cache

    def drop_outdated(self, container: nn.Module) -> None:
        """Let go of replaced modules and tensors, and of the graphs that read them."""
        self.states = [state for state in self.states if state.snapshot.may_hold_again(container)]


def call_modes(device: torch.device) -> Hashable:
    """What a plan depends on besides the modules and the input."""
    kind = device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if autocast else None
    return dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def stored_plans(container: nn.Module) -> StoredPlans | None:
    stored: StoredPlans | None = vars(container).get(ATTRIBUTE)
    return stored


def cache_for(container: nn.Module, device: torch.device) -> PlanCache | None:
    """The cache for the modules as they are now, or None if this call has to plan afresh."""
    # Dropping a state destroys its graphs, which would spoil a capture of the user's.
    if torch.compiler.is_compiling() or has_global_hooks() or is_capturing(device):
        return None
    if stored := stored_plans(container):
        return stored.current(container)
    # Many containers, such as slices, are called only once, so the first call takes no snapshot.
    vars(container)[ATTRIBUTE] = StoredPlans()
    return None
