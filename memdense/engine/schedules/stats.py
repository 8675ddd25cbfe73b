"""The one `[5, channels]` tensor that holds the vectors of all the norms of a fused group.

Its rows are `mean`, `var`, `invstd`, `scale` and `shift`, with the norms side by side in each.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.base import Ops
from ..ops.operands import Norm, accumulator_dtype
from ..ops.sync_group import SyncGroup
from .base import TensorSpec

_ROWS = 5
_SCALE_ROW = 3


class NormSpec(NamedTuple):
    channels: int
    eps: float
    use_batch_stats: bool
    # How a norm in training mode moves its buffers.
    tracks: bool = False  # Whether it has a running mean and variance.
    counts: bool = False  # Whether it has a `num_batches_tracked`.
    momentum: float | None = None  # None means a plain average.


def stats_spec(norms: Sequence[NormSpec], dtype: torch.dtype, device: torch.device) -> TensorSpec:
    channels = sum(norm.channels for norm in norms)
    # Padded so that every row starts on a 16-byte boundary.
    shape = (_ROWS, channels + -channels % 4)
    return TensorSpec(shape, accumulator_dtype(dtype), device)


def split_norms(vector: Tensor, norms: Sequence[NormSpec | Norm]) -> Sequence[Tensor]:
    """Each norm's slice of one row."""
    channels = [norm.channels for norm in norms]
    return vector[: sum(channels)].split_with_sizes(channels)


def norms_over(
    stats: Tensor,
    bn_weights: Sequence[Tensor],
    bn_biases: Sequence[Tensor],
    specs: Sequence[NormSpec],
    inference: bool,
    sync: SyncGroup | None,
) -> list[Norm]:
    """Each norm, with views of `stats`. For `inference` only `scale` and `shift` get views.

    The other views would be a twentieth of a small input's inference.
    """
    channels, eps, use_batch_stats, *_ = zip(*specs, strict=True)
    skipped = _SCALE_ROW if inference else 0
    rows: list[Sequence[Tensor]] = [[stats.new_empty(0)] * len(channels)] * skipped
    rows += [row.split_with_sizes(channels) for row in stats[skipped:, : sum(channels)]]
    shared = [sync] * len(channels)
    fields = zip(bn_weights, bn_biases, eps, use_batch_stats, *rows, shared, strict=True)
    return list(map(Norm._make, fields))


def fill_from_running(
    ops: Ops, stats: Tensor, norms: Sequence[Norm], running: Sequence[Tensor]
) -> None:
    """Fill the stats of all norms in eval mode. `running` holds a mean and a variance for each.

    These are copies, since a later training pass may move the buffers before this one's backward.
    """
    if not running:
        return
    pairs = zip(running[::2], running[1::2], strict=True)
    # The others get batch stats later. Until then any vector of the right length will do.
    sources = [
        (n.eps, n.weight, n.bias, *((n.weight, n.weight) if n.use_batch_stats else next(pairs)))
        for n in norms
    ]
    start = 0
    # Neighbours with one eps, which is usually all of them, count as one wide norm.
    for eps, alike in groupby(sources, itemgetter(0)):
        _, weights, biases, means, variances = zip(*alike, strict=True)
        # Parameters and buffers may differ in type, which would make one `cat` slow.
        weight, bias = torch.cat(weights + biases).chunk(2)
        own = stats[:, start : (start := start + weight.shape[0])]
        joined = Norm._make((weight, bias, eps, False, *own, None))
        ops.copy_stats(joined, *torch.cat(means + variances).chunk(2))
