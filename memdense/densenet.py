"""The general DenseNet, with torchvision's module tree, key order and initialisation."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._utils.arguments import fraction, positive_int, positive_ints, require_choice
from ._utils.dimensions import Kinds, kinds_for
from ._utils.strides import STEM_STEPS, Strides, checked_strides, int_if_uniform
from ._utils.torch_private import is_saved_by_its_node, is_view
from .blocks import DenseBlock, Transition
from .conversion import convert
from .engine.ops.backends.select import Backend
from .engine.plan.keep_policy import Recompute
from .engine.plan.segments import EngineOptions, Graphs
from .features import Features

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
        spatial_dims: 1 for signals, 2 for images, 3 for volumes.
        stem: "imagenet" is a strided 7x7 convolution, BatchNorm, ReLU and max pooling.
            "cifar" is one 3x3 convolution.
        strides: Those of the "imagenet" stem's convolution and pooling, and of the transitions.
            Each is 1 or 2 along each axis. Give one for all, such as `(2, 2, 1)` to keep every
            slice of a volume, or a list of them, such as `[(2, 2, 1), (2, 2, 1), 2, 2, 2]`.
        efficient: Whether to train in the memory-efficient way. False gives ordinary modules.
        backend: "auto" uses the Triton kernels on CUDA and torch operators elsewhere.
        recompute: Which layers compute their bottleneck again in backward. "auto" spares those
            that can keep it without raising the peak. "never" is faster and takes more memory.
        graphs: "auto" replays a call that repeats as CUDA graphs. "never" turns that off.
    """

    __constants__ = ("spatial_dims",)
    spatial_dims = 2  # For models that were pickled without one.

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
        spatial_dims: int = 2,
        stem: StemKind = "imagenet",
        strides: Strides = 2,
        efficient: bool = True,
        backend: Backend = "auto",
        recompute: Recompute = "auto",
        graphs: Graphs = "auto",
    ) -> None:
        super().__init__()
        block_config = positive_ints("block_config", block_config)
        width = positive_int("num_init_features", num_init_features)
        num_classes = positive_int("num_classes", num_classes)
        compression_rate = fraction("compression_rate", compression_rate, excluding=0)
        in_channels = positive_int("in_channels", in_channels)
        kinds = kinds_for(spatial_dims)
        self.spatial_dims = int(spatial_dims)
        require_choice("stem", stem, get_args(StemKind))
        EngineOptions(backend, recompute, graphs).check()
        in_stem = STEM_STEPS if stem == "imagenet" else 0
        steps = checked_strides(strides, self.spatial_dims, in_stem, len(block_config))

        children = _stem_children(kinds, steps[:in_stem], in_channels, width)
        shared: dict[str, Any] = {"spatial_dims": self.spatial_dims, "efficient": efficient}
        for number, layers in enumerate(block_config, 1):
            children[f"denseblock{number}"] = block = DenseBlock(
                width, layers, growth_rate, bn_size, drop_rate, bottleneck=bottleneck, **shared
            )
            width = block.out_channels
            if number < len(block_config):
                width = _compress(width, compression_rate)
                children[f"transition{number}"] = Transition(
                    block.out_channels, width, steps[in_stem + number - 1], **shared
                )
        children["norm5"] = kinds.norm(width)
        self.features: nn.Sequential = Features(children)
        self.classifier = nn.Linear(width, num_classes)

        nn.init.zeros_(self.classifier.bias)
        for module in self.features.modules():
            if isinstance(module, kinds.conv):
                nn.init.kaiming_normal_(module.weight)
        if efficient:
            convert(self, backend=backend, recompute=recompute, graphs=graphs)

    def forward(self, x: Tensor) -> Tensor:
        active = _last_relu(self.features(x))
        if self.spatial_dims == 1:
            pooled = F.adaptive_avg_pool1d(active, 1)
        elif self.spatial_dims == 2:
            pooled = F.adaptive_avg_pool2d(active, (1, 1))
        else:
            pooled = F.adaptive_avg_pool3d(active, (1, 1, 1))
        logits: Tensor = self.classifier(torch.flatten(pooled, 1))
        return logits


def _last_relu(x: Tensor) -> Tensor:
    """In place, as torchvision's is: a Grad-CAM hook that kept `x` sees the difference.

    Out of place only where autograd forbids the write, and so torchvision fails.
    """
    if torch.jit.is_scripting():
        return F.relu(x, inplace=True)
    return _relu_in_place_if_allowed(x)


@torch.jit.unused
def _relu_in_place_if_allowed(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # Dynamo can neither read `grad_fn` nor catch the refusal.
        return F.relu(x, inplace=not (x.requires_grad and is_view(x)))
    if not is_saved_by_its_node(x):
        # Autograd refuses, before any write, a leaf and the view that a full backward hook returns.
        with suppress(RuntimeError):
            return F.relu(x, inplace=True)
    return F.relu(x)


def _stem_children(
    kinds: Kinds, strides: list[tuple[int, ...]], in_channels: int, width: int
) -> OrderedDict[str, nn.Module]:
    if not strides:  # The "cifar" stem.
        return OrderedDict(conv0=kinds.conv(in_channels, width, 3, padding=1, bias=False))
    conv_stride: Any = strides[0]
    # An axis that is not strided is not pooled either, which would blur it.
    window = tuple(2 * step - 1 for step in strides[1])
    padding = tuple(step - 1 for step in strides[1])
    pooling: list[Any] = [int_if_uniform(sides) for sides in (window, strides[1], padding)]
    return OrderedDict(
        conv0=kinds.conv(in_channels, width, 7, stride=conv_stride, padding=3, bias=False),
        norm0=kinds.norm(width),
        relu0=nn.ReLU(inplace=True),
        pool0=kinds.max_pool(*pooling),
    )


def _compress(width: int, rate: float) -> int:
    if width * rate < 1:
        raise ValueError(
            f"compression_rate={rate} leaves a transition none of its {width} channels; "
            f"use at least 1/{width}"
        )
    return int(width * rate)
