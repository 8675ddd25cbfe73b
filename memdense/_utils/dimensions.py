"""torch's modules for signals, images and volumes."""

from typing import NamedTuple

from torch import nn

from .arguments import positive_int, require_choice

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
MaxPool = nn.MaxPool1d | nn.MaxPool2d | nn.MaxPool3d
AvgPool = nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d


class Kinds(NamedTuple):
    conv: type[Conv]
    norm: type[BatchNorm]
    max_pool: type[MaxPool]
    avg_pool: type[AvgPool]


# By the number of spatial dimensions.
KINDS = {
    1: Kinds(nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d, nn.AvgPool1d),
    2: Kinds(nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d),
    3: Kinds(nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d, nn.AvgPool3d),
}


def kinds_for(spatial_dims: int) -> Kinds:
    require_choice("spatial_dims", positive_int("spatial_dims", spatial_dims), tuple(KINDS))
    return KINDS[spatial_dims]
