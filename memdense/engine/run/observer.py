"""Where a call notes how each segment really ran, while `explain` is listening."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch
from torch import nn

from ..plan.reason import FallbackReason
from ..plan.segments import Segment

Route = Literal["fused", "recomputed", "ordinary"]


class Outcome(NamedTuple):
    segment: Segment
    route: Route
    backend: str | None = None  # If it is fused.
    reason: FallbackReason | None = None  # With neither, it is a module that is simply called.


class Observations(NamedTuple):
    outcomes: list[Outcome]
    refusals: dict[nn.Module, FallbackReason]  # Of containers that ran their plain `forward`.
    entered: set[nn.Module]  # The traced modules that were called.


_thread = threading.local()


@contextmanager
def observing() -> Iterator[Observations]:
    _thread.observations = observations = Observations([], {}, set())
    try:
        yield observations
    finally:
        _thread.observations = None


def observations() -> Observations | None:
    return None if torch.compiler.is_compiling() else getattr(_thread, "observations", None)


def note(outcomes: Sequence[Outcome]) -> None:
    if seen := observations():
        seen.outcomes.extend(outcomes)
