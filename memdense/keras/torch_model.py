"""Fitting the modules for a Keras model's layers into a DenseNet's module tree."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import keras
from torch import nn

from ..densenet import DenseNet
from .counterparts import ACTIVATIONS, GLOBAL_AVERAGE_POOLS, GLOBAL_MAX_POOLS
from .keras_graph import Step, refusal, steps_of
from .torch_modules import Piece, pieces_for

_BASIC_LAYER_LENGTH = 4  # With its dropout.


def build_torch_model(source: keras.Model) -> nn.Module:
    if not isinstance(source, keras.Model):
        raise TypeError(f"from_keras takes a keras.Model, not {type(source).__name__}")
    steps = steps_of(source)
    _check_weights(steps, [])
    pieces = pieces_for(steps)
    model = _skeleton(source, pieces)
    remaining = iter(pieces)
    for name, child in model.features.named_children():
        if name.startswith("denseblock"):
            for layer in child.children():
                _fill_layer(layer, _take(remaining, "a concatenation", source))
        elif name.startswith("transition"):
            _fill(child, remaining, source)
        else:
            _replace(model.features, name, remaining, source)
    relu = _take(remaining, "ReLU", source)
    if type(relu.module) is not nn.ReLU:
        raise refusal(relu.layer, "a DenseNet has ReLU here")
    return _with_head(model, list(remaining))


def _check_weights(steps: Sequence[Step], seen: list[keras.Layer]) -> None:
    for layer, _, _, branch in steps:
        if layer.weights:
            if layer in seen:
                raise refusal(layer, "its weights are used twice")
            seen.append(layer)
            own, stem = layer.variable_dtype, seen[0].variable_dtype
            if own != stem:
                raise refusal(layer, f"its variables are {own}, and the stem's are {stem}")
        _check_weights(branch or (), seen)


def _skeleton(source: keras.Model, pieces: Sequence[Piece]) -> DenseNet:
    """A DenseNet with the right tree. Its widths do not matter, as every leaf is replaced."""
    runs = groupby(pieces, lambda piece: piece.branch is not None)
    blocks = [list(run) for is_block, run in runs if is_block]
    if not blocks:
        raise refusal(source, "it has no dense block")
    return DenseNet(
        growth_rate=1,
        block_config=[len(block) for block in blocks],
        num_init_features=1,
        bottleneck=len(blocks[0][0].branch or ()) > _BASIC_LAYER_LENGTH,
        stem="cifar" if any(piece.branch for piece in pieces[:2]) else "imagenet",
        spatial_dims=len(source.inputs[0].shape) - 2,
    )


def _fill_layer(layer: Any, concatenation: Piece) -> None:
    if concatenation.branch is None:
        raise refusal(concatenation.layer, "a DenseNet has a dense layer here")
    branch = iter(concatenation.branch)
    _fill(layer, branch, concatenation.layer)
    for at, extra in enumerate(branch):
        if at or not isinstance(extra.module, nn.Dropout):
            raise refusal(extra.layer, "only one dropout may follow a dense layer")
        layer.drop_rate, layer.training = extra.module.p, extra.module.training


def _fill(parent: nn.Module, pieces: Iterator[Piece], owner: keras.Layer) -> None:
    for name, _ in parent.named_children():
        _replace(parent, name, pieces, owner)


def _replace(parent: nn.Module, name: str, pieces: Iterator[Piece], owner: keras.Layer) -> None:
    kind = type(parent.get_submodule(name))
    layer, module, _ = _take(pieces, kind.__name__, owner)
    if type(module) is not kind and not (kind in ACTIVATIONS and type(module) in ACTIVATIONS):
        raise refusal(layer, f"a DenseNet has {kind.__name__} here")
    if isinstance(module, nn.ReLU):
        module.inplace = True  # As the constructors make it: each follows a BatchNorm.
    parent.add_module(name, module)


def _take(pieces: Iterator[Piece], wanted: str, owner: keras.Layer) -> Piece:
    if (piece := next(pieces, None)) is None:
        raise refusal(owner, f"it ends where a DenseNet has {wanted}")
    return piece


def _with_head(model: DenseNet, head: Sequence[Piece]) -> nn.Module:
    """`head` is all that follows the last ReLU."""
    children: OrderedDict[str, nn.Module] = OrderedDict(features=model.features, relu=nn.ReLU())
    if not head:
        return nn.Sequential(children)
    pool, *rest = [piece.module for piece in head if piece.module is not None]
    if type(pool) not in GLOBAL_AVERAGE_POOLS + GLOBAL_MAX_POOLS:
        raise refusal(head[0].layer, "a DenseNet has global pooling here")
    classifier = nn.Sequential(*rest) if len(rest) > 1 else rest[0] if rest else nn.Identity()
    if type(pool) in GLOBAL_MAX_POOLS:
        children.update(pool=pool, flatten=nn.Flatten(), classifier=classifier)
        return nn.Sequential(children)
    model.add_module("classifier", classifier)
    return model
