"""Conv weights for other input than they were trained on: other channels, or volumes."""

import torch
from torch import Tensor


def from_rgb(weight: Tensor, channels: int) -> Tensor:
    """The stem's conv weight for this many channels, as timm makes it.

    One channel gets the sum, and so is treated as three copies of it were. More channels take the
    colours in turn, scaled to keep the size of the output.
    """
    if channels == 1:
        return weight.sum(1, keepdim=True)
    return weight[:, torch.arange(channels) % 3] * (3 / channels)


def inflated(weight: Tensor, axis: int, slices: int) -> Tensor:
    """A 2-D conv weight as the middle one of `slices` along a new spatial `axis`.

    Spread evenly, a part of it would fall on the padding, and in a thin volume most of it. The
    outputs would shrink, and no longer suit the running stats.
    """
    planes = [torch.zeros_like(weight)] * slices
    planes[slices // 2] = weight
    return torch.stack(planes, 2 + axis)
