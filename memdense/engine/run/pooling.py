"""The pooling that follows a skip map, run so that backward does not hold that map."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ..._utils.geometry import window_of
from ..plan.segments import Segment


def pool_leanly(segment: Segment, x: Tensor) -> Tensor:
    """`segment` is a max pooling, or a convolution and an average pooling, with no hooks."""
    *convs, pool = segment.modules()
    if convs and not _commute(convs[0], pool, x):
        x, convs = convs[0](x), []
    with saved_tensors_hooks(_shrink, _restore):
        x = pool(x)
    y: Tensor = convs[0](x) if convs else x
    return y


def _commute(conv: Any, pool: Any, x: Tensor) -> bool:
    axes = len(conv.kernel_size)
    pointwise = (
        prod(conv.weight.shape[2:]) == prod(conv.stride) == 1 and conv.padding == (0,) * axes
    )
    averages = not (any(window_of(pool, pool.kernel_size, axes).padding) or pool.ceil_mode)
    # The CPU's autocast gives 3-D pooling another type than the convolution.
    keeps_type = not (isinstance(pool, nn.AvgPool3d) and torch.is_autocast_enabled(x.device.type))
    return pointwise and averages and keeps_type and not getattr(pool, "divisor_override", None)


def _shrink(saved: Tensor) -> Tensor:
    """A pooling's backward reads only the shape of its input, and any positions of maxima."""
    if saved.is_floating_point():
        return saved.detach().new_zeros(()).expand(saved.shape)
    return saved.int() if prod(saved.shape[2:]) < 2**24 else saved


def _restore(saved: Tensor) -> Tensor:
    return saved if saved.is_floating_point() else saved.long()
