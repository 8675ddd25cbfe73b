"""Moving BatchNorm's running statistics, once per forward pass and never in a recomputation."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .ops.peers import Peers
from .statistics import split_norms


class Tracker(NamedTuple):
    """How one norm in training mode moves its buffers."""

    position: int  # Among the norms of its part.
    momentum: float | None  # None means a plain average.
    counts: bool  # Whether it has a `num_batches_tracked`.


def update_running(
    trackers: Sequence[Tracker],
    widths: Sequence[int],
    rows: int,
    statistics: Tensor,
    buffers: Sequence[Tensor],
    counters: Sequence[Tensor],
    peers: Peers | None,
) -> None:
    """Blend batch moments, taken over `rows` values, into a mean and a variance per tracker."""
    if counters:
        torch._foreach_add_(list(counters), 1)
    if not (rows or peers):
        return
    total = peers.total(statistics.new_full((), rows)) if peers else rows
    # The running variance is the unbiased one.
    moments = (
        split_norms(statistics[0], widths),
        split_norms(statistics[1] * (total / (total - 1)), widths),
    )
    # Native BatchNorm leaves the version counter alone too: a pending backward of an ordinary
    # module may have saved these buffers.
    targets = [buffer.data for buffer in buffers]
    narrow = [index for index, target in enumerate(targets) if target.dtype != statistics.dtype]
    blends = list(targets)
    for index in narrow:
        blends[index] = torch.empty_like(targets[index], dtype=statistics.dtype)
    if narrow:
        torch._foreach_copy_([blends[i] for i in narrow], [targets[i] for i in narrow])

    groups: dict[float, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    batches = iter(counters)
    for number, (position, momentum, counts) in enumerate(trackers):
        pairs = [(blends[2 * number + i], moments[i][position]) for i in range(2)]
        count = next(batches) if counts else None
        if momentum is not None:
            groups[momentum] += pairs
        elif count is not None:
            # A tensor, since reading the count would make the host wait for the device.
            share = count.to(statistics.dtype).reciprocal()
            for old, new in pairs:
                old.mul_(1 - share).add_(new * share)
    for momentum, pairs in groups.items():
        olds, news = zip(*pairs, strict=True)
        # As a tensor the factor is not wrapped anew for each buffer.
        torch._foreach_mul_(olds, statistics.new_full((), 1 - momentum))
        torch._foreach_add_(olds, news, alpha=momentum)

    if narrow:
        torch._foreach_copy_([targets[i] for i in narrow], [blends[i] for i in narrow])
