"""Moving BatchNorm's running statistics, once per forward pass and never in a recomputation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .ops.operands import Norm


class Tracker(NamedTuple):
    """The buffers of one norm in training mode. A `momentum` of None means a plain average."""

    position: int  # Among the norms of its schedule.
    mean: Tensor
    var: Tensor
    batches: Tensor | None
    momentum: float | None

    def weight_of_batch(self) -> float:
        if self.momentum is not None:
            return self.momentum
        return 0.0 if self.batches is None else 1 / float(self.batches)


def update_running(trackers: Sequence[Tracker], norms: Sequence[Norm], rows: int) -> None:
    """Blend each norm's batch moments, taken over `rows` values, into its tracker's buffers."""
    if not trackers:
        return
    if counters := [tracker.batches for tracker in trackers if tracker.batches is not None]:
        torch._foreach_add_(counters, 1)

    buffers: list[Tensor] = []
    moments: list[Tensor] = []
    decays: list[float] = []
    gains: list[float] = []
    for tracker in trackers:
        weight, norm = tracker.weight_of_batch(), norms[tracker.position]
        # Native BatchNorm leaves the version counter alone too: a pending backward of an ordinary
        # module may have saved these buffers.
        buffers += (tracker.mean.data, tracker.var.data)
        moments += (norm.mean, norm.var)
        decays += (1 - weight, 1 - weight)
        gains += (weight, weight * rows / (rows - 1))  # The running variance is the unbiased one.
    blended = torch._foreach_mul(moments, gains)
    old = [buffer.to(moments[0].dtype) for buffer in buffers]
    torch._foreach_add_(blended, torch._foreach_mul(old, decays))
    torch._foreach_copy_(buffers, blended)
