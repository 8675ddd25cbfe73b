"""Guessing from channel counts alone which modules are dense layers. Only messages rest on it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from ..._utils.dimensions import Conv


class _Child(NamedTuple):
    name: str
    module: nn.Module
    convs: list[Conv]


def likely_blocks(root: nn.Module) -> Iterator[tuple[str, dict[str, Conv]]]:
    """Each block's name, and the first convolution of each of its layers by that layer's name."""
    for path, module in root.named_modules():
        children = [
            _Child(f"{path}.{name}".lstrip("."), child, convs)
            for name, child in module.named_children()
            if (convs := [each for each in child.modules() if isinstance(each, Conv)])
        ]
        layers = [each for pair in pairwise(children) if _grows(*pair) for each in pair]
        # Two convolutions with no norm before them often have such sizes by chance.
        if len(layers) > 2 or (layers and not isinstance(_first_leaf(layers[0].module), Conv)):
            yield path, {layer.name: layer.convs[0] for layer in layers}


def _grows(first: _Child, second: _Child) -> bool:
    growth = first.convs[-1].out_channels
    return (
        len(first.convs) == len(second.convs)
        and second.convs[0].in_channels == first.convs[0].in_channels + growth
        and second.convs[-1].out_channels == growth
        and first.convs[-1].kernel_size == second.convs[-1].kernel_size
    )


def _first_leaf(module: nn.Module) -> nn.Module:
    return next(each for each in module.modules() if not each._modules)
