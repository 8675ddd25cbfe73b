"""The one tensor that holds the vectors of all the norms of a part, side by side.

Its rows are the fields of `Norm` from `mean` to `shift`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .ops.operands import Norm, accumulator_dtype
from .ops.peers import Peers
from .schedules.base import Outline

_ROWS = 5
_MOMENT_ROWS = 3  # Those before `scale`.


class NormSettings(NamedTuple):
    eps: float
    from_batch: bool


def statistics_outline(weights: Sequence[Tensor], dtype: torch.dtype) -> Outline:
    channels = sum(weight.shape[0] for weight in weights)
    # Padded so that every row starts on a 16-byte boundary.
    shape = (_ROWS, channels + -channels % 4)
    return Outline(shape, accumulator_dtype(dtype), weights[0].device)


def split_norms(vector: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    """Each norm's piece of one row."""
    return vector[: sum(widths)].split_with_sizes(widths)


def norms_over(
    statistics: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    settings: Sequence[NormSettings],
    only_applied: bool,
    peers: Peers | None,
) -> list[Norm]:
    """Norms that are `only_applied`, and neither fitted nor differentiated, get empty moments.

    Making those views would be a twentieth of a small input's inference.
    """
    widths = [weight.shape[0] for weight in weights]
    skipped = _MOMENT_ROWS if only_applied else 0
    rows: list[Sequence[Tensor]] = [[statistics.new_empty(0)] * len(widths)] * skipped
    rows += [row.split_with_sizes(widths) for row in statistics[skipped:, : sum(widths)]]
    shared = [peers] * len(widths)
    fields = zip(weights, biases, *zip(*settings, strict=True), *rows, shared, strict=True)
    return list(map(Norm._make, fields))


def fill_from_running(statistics: Tensor, norms: Sequence[Norm], running: Sequence[Tensor]) -> None:
    """Fit the norms in eval mode, all at once. `running` holds a mean and a variance for each.

    These are copies, since a later training pass may move the buffers before this one's backward.
    """
    if not running:
        return
    pairs = zip(running[::2], running[1::2], strict=True)
    # The other norms are fitted later. Until then any vector of the right length will do.
    sources = [
        (n.weight, n.bias, *((n.weight, n.weight) if n.from_batch else next(pairs))) for n in norms
    ]
    weight, bias, old_mean, old_var = (torch.cat(vectors) for vectors in zip(*sources, strict=True))
    mean, var, inverse_std, scale, shift = statistics[:, : weight.shape[0]]
    mean.copy_(old_mean)
    var.copy_(old_var)
    epsilons = [norm.eps for norm in norms]
    if len(set(epsilons)) == 1:
        torch.add(var, epsilons[0], out=inverse_std)
    else:
        inverse_std.copy_(var)
        torch._foreach_add_(
            list(split_norms(inverse_std, [norm.width for norm in norms])), epsilons
        )
    torch.mul(weight, inverse_std.rsqrt_(), out=scale)
    torch.addcmul(bias, mean, scale, value=-1, out=shift)
