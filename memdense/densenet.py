"""The general DenseNet, with torchvision's module tree, key order and initialisation."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .arguments import fraction, positive_int, positive_ints, require_bool, require_choice
from .efficient import EfficientBlock, EfficientFeatures, EfficientTransition
from .engine.ops.backends import Backend
from .engine.recompute import RECOMPUTE_MODES, Recompute
from .features import Features
from .layers import BasicLayer, BottleneckLayer, DenseBlock, Transition, transition_children

StemKind = Literal["imagenet", "cifar"]


class DenseNet(nn.Module):
    """A densely connected convolutional network (Huang et al., 2017).

    Args:
        growth_rate: Channels that each layer adds (the paper's k).
        block_config: Layers in each dense block.
        num_init_features: Channels that the stem makes.
        bn_size: A bottleneck has `bn_size * growth_rate` channels.
        drop_rate: Dropout on each layer's new channels.
        num_classes: Outputs of the classifier.
        compression_rate: Share of the channels that a transition keeps, rounded down.
        bottleneck: Whether layers have a 1x1 convolution before the 3x3.
        in_channels: Channels of the input images.
        stem: "imagenet" is a strided 7x7 convolution, BatchNorm, ReLU and max pooling.
            "cifar" is one 3x3 convolution.
        efficient: Whether to train in the memory-efficient way. False gives ordinary modules.
        backend: "auto" uses the Triton kernels on CUDA and torch operators elsewhere.
        recompute: Which layers compute their bottleneck again in backward. "auto" spares those
            that can keep it without raising the peak. "never" is faster and takes more memory.
    """

    def __init__(
        self,
        growth_rate: int = 32,
        block_config: Sequence[int] = (6, 12, 24, 16),
        num_init_features: int = 64,
        bn_size: int = 4,
        drop_rate: float = 0,
        num_classes: int = 1000,
        *,
        compression_rate: float = 0.5,
        bottleneck: bool = True,
        in_channels: int = 3,
        stem: StemKind = "imagenet",
        efficient: bool = True,
        backend: Backend = "auto",
        recompute: Recompute = "auto",
    ) -> None:
        super().__init__()
        growth_rate = positive_int("growth_rate", growth_rate)
        block_config = positive_ints("block_config", block_config)
        width = positive_int("num_init_features", num_init_features)
        bn_size = positive_int("bn_size", bn_size)
        drop_rate = fraction("drop_rate", drop_rate, excluding=1)
        num_classes = positive_int("num_classes", num_classes)
        compression_rate = fraction("compression_rate", compression_rate, excluding=0)
        in_channels = positive_int("in_channels", in_channels)
        require_bool("bottleneck", bottleneck)
        require_bool("efficient", efficient)
        require_choice("stem", stem, get_args(StemKind))
        require_choice("backend", backend, get_args(Backend))
        require_choice("recompute", recompute, RECOMPUTE_MODES)

        block_type = EfficientBlock if efficient else DenseBlock
        transition_type = EfficientTransition if efficient else Transition
        children = _stem_children(stem, in_channels, width)
        for number, layers in enumerate(block_config, 1):
            widths = range(width, width + layers * growth_rate, growth_rate)
            children[f"denseblock{number}"] = block_type(
                BottleneckLayer(channels, growth_rate, bn_size, drop_rate)
                if bottleneck
                else BasicLayer(channels, growth_rate, drop_rate)
                for channels in widths
            )
            width = widths.stop
            if number < len(block_config):
                width = _compress(width, compression_rate)
                children[f"transition{number}"] = transition_type(
                    transition_children(widths.stop, width)
                )
        children["norm5"] = nn.BatchNorm2d(width)
        self.features: nn.Sequential = (EfficientFeatures if efficient else Features)(children)
        self.classifier = nn.Linear(width, num_classes)

        nn.init.zeros_(self.classifier.bias)
        for module in self.features.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
            elif isinstance(module, EfficientFeatures | EfficientBlock | EfficientTransition):
                module.backend, module.recompute = backend, recompute

    def forward(self, x: Tensor) -> Tensor:
        # Out of place, unlike torchvision's, so that backward hooks on `features` work.
        active = F.relu(self.features(x))
        logits: Tensor = self.classifier(torch.flatten(F.adaptive_avg_pool2d(active, (1, 1)), 1))
        return logits


def _stem_children(stem: StemKind, in_channels: int, width: int) -> OrderedDict[str, nn.Module]:
    if stem == "cifar":
        return OrderedDict(conv0=nn.Conv2d(in_channels, width, 3, padding=1, bias=False))
    return OrderedDict(
        conv0=nn.Conv2d(in_channels, width, 7, stride=2, padding=3, bias=False),
        norm0=nn.BatchNorm2d(width),
        relu0=nn.ReLU(inplace=True),
        pool0=nn.MaxPool2d(3, stride=2, padding=1),
    )


def _compress(width: int, rate: float) -> int:
    if width * rate < 1:
        raise ValueError(
            f"compression_rate={rate} leaves a transition none of its {width} channels; "
            f"use at least 1/{width}"
        )
    return int(width * rate)
