"""Merging the means and variances of a batch's chunks or ranks, in plain torch."""

import torch
from torch import Tensor

from .operands import Norm, row_count


def merge_stats(
    means: Tensor, variances: Tensor, shares: Tensor, mean: Tensor, var: Tensor
) -> None:
    """Chan's formula along axis 0, into `mean` and `var`. `variances` is overwritten."""
    # A second round wins back the digits that summing large means loses.
    rough = (means * shares).sum(0)
    distances = means - rough
    miss = (distances * shares).sum(0)
    torch.add(rough, miss, out=mean)
    torch.sum(variances.add_(distances.sub_(miss).square_()).mul_(shares), 0, out=var)


def fill_scale_shift(norm: Norm) -> None:
    """Fill the vectors that follow from `mean` and `var`."""
    torch.add(norm.var, norm.eps, out=norm.invstd).rsqrt_()
    torch.mul(norm.weight, norm.invstd, out=norm.scale)
    torch.addcmul(norm.bias, norm.mean, norm.scale, value=-1, out=norm.shift)


def sync_batch_stats(norm: Norm, x: Tensor, known: Norm | None = None) -> None:
    """Merge across all ranks the stats of the channels after `known`'s, taken over `x`'s rows."""
    if norm.sync is None:
        return
    start = known.channels if known else 0
    mean, var = norm.mean[start:], norm.var[start:]
    everyone = norm.sync.gather(torch.stack((mean, var, torch.full_like(mean, row_count(x)))))
    means, variances, counts = everyone.unbind(1)
    merge_stats(means, variances, counts / counts.sum(0), mean, var)
    fill_scale_shift(norm)


def sync_correction(norm: Norm, correction: Tensor | None, x: Tensor) -> Tensor | None:
    """`offset` and `slope`, `[2, channels]`, with those of the other ranks' rows added."""
    if norm.sync is None or correction is None:
        return correction
    return torch.stack(tuple(norm.sync.share_of_sums(row_count(x), *correction)))
