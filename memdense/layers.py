"""A DenseNet's layers, blocks and transitions as ordinary modules, with torchvision's names.

These are the reference that the engine is tested against, so they use nothing of it.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ._utils.dimensions import Kinds


def _concatenate(features: Tensor | list[Tensor]) -> Tensor:
    """Always a copy: the module that reads it may work in place."""
    if isinstance(features, list):
        return _copy(features[0]) if len(features) == 1 else torch.cat(features, 1)
    return _copy(features)


def _copy(x: Tensor) -> Tensor:
    # FX quantisation stops at a clone, and ONNX quantisation rejects a Concat of one input.
    if torch.jit.is_scripting():
        return x.clone()
    else:  # TorchScript compiles all that is not in this branch.
        return torch.cat([x], 1) if isinstance(x, fx.Proxy) else x.clone()


class DenseLayer(nn.Module):
    """Takes the block's feature maps so far and returns only its own new ones."""

    def __init__(self, drop_rate: float) -> None:
        super().__init__()
        self.drop_rate = float(drop_rate)

    def _drop(self, new: Tensor) -> Tensor:
        return F.dropout(new, self.drop_rate, self.training) if self.drop_rate > 0 else new


class BottleneckLayer(DenseLayer):
    """BN-ReLU-1x1 to `bn_size * growth_rate` channels, then BN-ReLU-3x3."""

    def __init__(
        self, kinds: Kinds, channels: int, growth_rate: int, bn_size: int, drop_rate: float
    ) -> None:
        super().__init__(drop_rate)
        middle = bn_size * growth_rate
        self.norm1 = kinds.norm(channels)
        self.relu1 = nn.ReLU(inplace=True)
        self.conv1 = kinds.conv(channels, middle, 1, bias=False)
        self.norm2 = kinds.norm(middle)
        self.relu2 = nn.ReLU(inplace=True)
        self.conv2 = kinds.conv(middle, growth_rate, 3, padding=1, bias=False)

    def forward(self, input: Tensor | list[Tensor]) -> Tensor:
        middle = self.conv1(self.relu1(self.norm1(_concatenate(input))))
        return self._drop(self.conv2(self.relu2(self.norm2(middle))))


class BasicLayer(DenseLayer):
    """BN-ReLU-3x3, with no bottleneck."""

    def __init__(self, kinds: Kinds, channels: int, growth_rate: int, drop_rate: float) -> None:
        super().__init__(drop_rate)
        self.norm1 = kinds.norm(channels)
        self.relu1 = nn.ReLU(inplace=True)
        self.conv1 = kinds.conv(channels, growth_rate, 3, padding=1, bias=False)

    def forward(self, input: Tensor | list[Tensor]) -> Tensor:
        return self._drop(self.conv1(self.relu1(self.norm1(_concatenate(input)))))


class DenseBlock(nn.ModuleDict):
    """Returns its input followed by every layer's output."""

    def __init__(self, layers: Iterable[DenseLayer]) -> None:
        super().__init__({f"denselayer{number}": layer for number, layer in enumerate(layers, 1)})

    def forward(self, init_features: Tensor) -> Tensor:
        return self._call_children(init_features)

    # TorchScript has no `super()`, so subclasses reach the plain pass under this name.
    def _call_children(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.values():
            features.append(layer(features))
        return torch.cat(features, 1)


class Chain(nn.Sequential):
    """A Sequential whose plain pass subclasses can reach under TorchScript."""

    def _call_children(self, x: Tensor) -> Tensor:
        for module in self:
            x = module(x)
        return x


class Transition(Chain):
    """BN-ReLU-1x1 and average pooling. It is built from its children so that it slices."""


def transition_children(
    kinds: Kinds, channels: int, out_channels: int, stride: Any
) -> OrderedDict[str, nn.Module]:
    return OrderedDict(
        norm=kinds.norm(channels),
        relu=nn.ReLU(inplace=True),
        conv=kinds.conv(channels, out_channels, 1, bias=False),
        pool=kinds.avg_pool(stride, stride),
    )
