"""From the moments of pieces of a batch to a fitted norm, in plain torch."""

import torch
from torch import Tensor

from .operands import Norm


def merge_moments(
    means: Tensor, variances: Tensor, shares: Tensor, mean: Tensor, var: Tensor
) -> None:
    """Chan's formula along axis 0, into `mean` and `var`. `variances` is overwritten."""
    # A second round wins back the digits that summing large means loses.
    rough = (means * shares).sum(0)
    distances = means - rough
    miss = (distances * shares).sum(0)
    torch.add(rough, miss, out=mean)
    torch.sum(variances.add_(distances.sub_(miss).square_()).mul_(shares), 0, out=var)


def fit_to_moments(norm: Norm) -> None:
    """Fill the vectors that follow from `mean` and `var`."""
    torch.add(norm.var, norm.eps, out=norm.inverse_std).rsqrt_()
    torch.mul(norm.weight, norm.inverse_std, out=norm.scale)
    torch.addcmul(norm.bias, norm.mean, norm.scale, value=-1, out=norm.shift)


def fit_to_peers(norm: Norm, rows: int, start: int = 0) -> None:
    """Widen the moments from channel `start` on, taken over `rows`, to the batches of all peers."""
    if norm.peers is None:
        return
    mean, var = norm.mean[start:], norm.var[start:]
    everyone = norm.peers.gather(torch.stack((mean, var, torch.full_like(mean, rows))))
    means, variances, counts = everyone.unbind(1)
    merge_moments(means, variances, counts / counts.sum(0), mean, var)
    fit_to_moments(norm)
