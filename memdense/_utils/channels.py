"""Going between the channel orders of `cat([x, new])` and `cat([new, x])`."""

from collections.abc import Sequence

import torch
from torch import Tensor


def reversed_runs(widths: Sequence[int], device: torch.device | None = None) -> Tensor:
    """The indices of consecutive runs of these `widths`, with the last run first.

    Made on the device, since a CUDA graph cannot capture a copy from the host.
    """
    return torch.cat(torch.arange(sum(widths), device=device).split_with_sizes(widths)[::-1])
