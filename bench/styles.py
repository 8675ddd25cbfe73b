"""DenseNets in the styles that people type from tutorials. The tests use them too.

Each follows the structure of a well-known repository, and is written for this project.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SequentialLayer(nn.Sequential):
    """A Sequential that concatenates in its `forward`, as in torchreid and early torchvision."""

    def __init__(self, channels: int, growth: int, drop_rate: float = 0) -> None:
        super().__init__(
            *_bn_relu_conv(channels, 4 * growth, 1), *_bn_relu_conv(4 * growth, growth, 3)
        )
        self.drop_rate = drop_rate

    def forward(self, x: Tensor) -> Tensor:
        new = super().forward(x)  # type: ignore[no-untyped-call]
        if self.drop_rate > 0:
            new = F.dropout(new, p=self.drop_rate, training=self.training)
        return torch.cat([x, new], 1)


def _bn_relu_conv(channels: int, out: int, size: int, bias: bool = False) -> list[nn.Module]:
    conv = nn.Conv2d(channels, out, size, padding=size // 2, bias=bias)
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True), conv]


def _joining(*modules: nn.Module) -> Callable[..., Tensor]:
    def run(*maps: Tensor) -> Tensor:
        x = torch.cat(maps, 1)
        for module in modules:
            x = module(x)
        return x

    return run


class ListLayer(nn.Module):
    """Takes all earlier maps as arguments, and joins them in a closure, as gpleiss's does."""

    def __init__(self, channels: int, growth: int, drop_rate: float = 0) -> None:
        super().__init__()
        self.norm1, self.relu1, self.conv1 = _bn_relu_conv(channels, 4 * growth, 1)
        self.norm2, self.relu2, self.conv2 = _bn_relu_conv(4 * growth, growth, 3)
        self.drop_rate, self.checkpoints = drop_rate, False

    def forward(self, *maps: Tensor) -> Tensor:
        narrow = _joining(self.norm1, self.relu1, self.conv1)
        if self.checkpoints and any(each.requires_grad for each in maps):
            middle = torch.utils.checkpoint.checkpoint(narrow, *maps, use_reentrant=False)
        else:
            middle = narrow(*maps)
        new: Tensor = self.conv2(self.relu2(self.norm2(middle)))
        return F.dropout(new, self.drop_rate, self.training) if self.drop_rate > 0 else new


class ListBlock(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        for number, layer in enumerate(layers):
            self.add_module(f"layer{number}", layer)

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for _, layer in self.named_children():
            maps.append(layer(*maps))
        return torch.cat(maps, 1)


class FeaturesNet(nn.Module):
    """All in one Sequential. `lists` gives gpleiss's style, and otherwise it is torchreid's."""

    def __init__(
        self, depths: Sequence[int], growth: int, lists: bool, large: bool = False, **options: Any
    ) -> None:
        super().__init__()
        width = 2 * growth
        parts: list[nn.Module] = [nn.Conv2d(3, width, 3, padding=1, bias=False)]
        if large:
            parts = [nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
            parts.append(nn.MaxPool2d(3, 2, 1))
        layer, block = (ListLayer, ListBlock) if lists else (SequentialLayer, nn.Sequential)
        for number, depth in enumerate(depths):
            if number:
                parts.append(nn.Sequential(*_bn_relu_conv(width, width // 2, 1), nn.AvgPool2d(2)))
                width //= 2
            parts.append(
                block(*(layer(width + n * growth, growth, **options) for n in range(depth)))
            )
            width += depth * growth
        self.features = nn.Sequential(*parts, nn.BatchNorm2d(width))
        self.classifier = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        active = F.relu(self.features(x), inplace=True)
        logits: Tensor = self.classifier(F.adaptive_avg_pool2d(active, 1).flatten(1))
        return logits


class FunctionalLayer(nn.Module):
    """Calls `F.relu`, as bamos's does. kuangliu's puts its `new_first`."""

    def __init__(
        self,
        channels: int,
        growth: int,
        bottleneck: bool = True,
        new_first: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__()
        middle = 4 * growth if bottleneck else channels
        self.bn1 = nn.BatchNorm2d(channels) if bottleneck else None
        self.conv1 = nn.Conv2d(channels, middle, 1, bias=bias) if bottleneck else None
        self.bn2 = nn.BatchNorm2d(middle)
        self.conv2 = nn.Conv2d(middle, growth, 3, padding=1, bias=bias)
        self.new_first = new_first

    def forward(self, x: Tensor) -> Tensor:
        new = x
        if self.bn1 is not None and self.conv1 is not None:
            new = self.conv1(F.relu(self.bn1(new)))
        new = self.conv2(F.relu(self.bn2(new)))
        if self.new_first:
            return torch.cat([new, x], 1)
        return torch.cat((x, new), dim=1)


class FunctionalTransition(nn.Module):
    def __init__(self, channels: int, bias: bool) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(channels)
        self.conv = nn.Conv2d(channels, channels // 2, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(self.conv(F.relu(self.bn(x))), 2)


class OwnForwardNet(nn.Module):
    """Calls its blocks and transitions from its own `forward`, as bamos's and kuangliu's do."""

    def __init__(
        self, depths: Sequence[int], growth: int, bias: bool = False, **options: Any
    ) -> None:
        super().__init__()
        width = 2 * growth
        self.conv = nn.Conv2d(3, width, 3, padding=1, bias=bias)
        self.blocks, self.transitions = nn.ModuleList(), nn.ModuleList()
        for number, depth in enumerate(depths):
            if number:
                self.transitions.append(FunctionalTransition(width, bias))
                width //= 2
            widths = range(width, width := width + depth * growth, growth)
            layers = (FunctionalLayer(each, growth, bias=bias, **options) for each in widths)
            self.blocks.append(nn.Sequential(*layers))
        self.bn, self.fc = nn.BatchNorm2d(width), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks[0](self.conv(x))
        for transition, block in zip(self.transitions, self.blocks[1:]):  # noqa: B905
            x = block(transition(x))
        x = F.relu(self.bn(x))
        x = F.avg_pool2d(x, x.size(2))
        return F.log_softmax(self.fc(x.view(x.size(0), -1)), dim=1)


class TiramisuBlock(nn.Module):
    """Its layers return their new maps, and so does the block on the way up."""

    def __init__(self, channels: int, growth: int, depth: int, only_new: bool, rate: float) -> None:
        super().__init__()
        self.only_new = only_new
        self.layers = nn.ModuleList(
            nn.Sequential(
                *_bn_relu_conv(channels + n * growth, growth, 3, True), nn.Dropout2d(rate)
            )
            for n in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        made = []
        for layer in self.layers:
            made.append(layer(x))
            x = torch.cat([x, made[-1]], 1)
        return torch.cat(made, 1) if self.only_new else x


class TransitionUp(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(channels, channels, 3, stride=2)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = self.conv(x)
        _, _, height, width = skip.size()
        top, left = (x.size(2) - height) // 2, (x.size(3) - width) // 2
        return torch.cat([x[:, :, top : top + height, left : left + width], skip], 1)


class Tiramisu(nn.Module):
    """FC-DenseNet (Jégou et al., 2017). The defaults give the one of 103 layers."""

    def __init__(
        self, depths: Sequence[int] = (4, 5, 7, 10, 12, 15), growth: int = 16, rate: float = 0.2
    ) -> None:
        super().__init__()
        width, skips = 3 * growth, []
        self.first = nn.Conv2d(3, width, 3, padding=1)
        self.down, self.shrink, self.grow, self.up = (nn.ModuleList() for _ in range(4))
        for depth in depths[:-1]:
            self.down.append(TiramisuBlock(width, growth, depth, False, rate))
            skips.append(width := width + depth * growth)
            mixing = _bn_relu_conv(width, width, 1, bias=True)
            self.shrink.append(nn.Sequential(*mixing, nn.Dropout2d(rate), nn.MaxPool2d(2)))
        self.middle = TiramisuBlock(width, growth, depths[-1], True, rate)
        for below, depth in pairwise(depths[::-1]):
            self.grow.append(TransitionUp(below * growth))
            width = below * growth + skips.pop()
            self.up.append(TiramisuBlock(width, growth, depth, bool(skips), rate))
        self.last = nn.Conv2d(width + depths[0] * growth, 11, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.first(x), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x))
            x = shrink(skips[-1])
        x = self.middle(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(grow(x, skips.pop()))
        logits: Tensor = self.last(x)
        return logits
