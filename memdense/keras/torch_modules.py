"""The torch modules that do what a run of Keras layers does."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import torch
from keras import layers
from torch import nn

from .counterparts import (
    ACTIVATIONS,
    CHANNEL_DROPOUTS,
    CONVS,
    GLOBAL_AVERAGE_POOLS,
    GLOBAL_MAX_POOLS,
    KERAS_CLASSES,
    MAX_POOLS,
    NORMS,
    ZERO_PADDINGS,
    Unmatched,
    keras_views,
    require,
)
from .keras_graph import Step, refusal

_TORCH_CLASSES: dict[type, Any] = {layer: kind for kind, layer in KERAS_CLASSES.items()}
_TORCH_ACTIVATIONS = {function: kind for kind, function in ACTIVATIONS.items()}


class Piece(NamedTuple):
    """A module and the layer that it is from. A concatenation has a branch instead."""

    layer: keras.Layer
    module: nn.Module | None
    branch: "list[Piece] | None" = None


def pieces_for(steps: Iterable[Step]) -> list[Piece]:
    pieces: list[Piece] = []
    for step, zeros in _with_padding(steps):
        if step.branch is not None:
            pieces.append(Piece(step.layer, None, pieces_for(step.branch)))
            continue
        try:
            modules = _modules_for(step, zeros)
            # torch pads with minus infinity, which matches zeros only if nothing is negative.
            after_relu = bool(pieces) and type(pieces[-1].module) is nn.ReLU
            if zeros and type(modules[0]) in MAX_POOLS and not after_relu:
                raise Unmatched("max pooling with padding must follow a ReLU")
            if step.layer.weights:
                _copy_weights(step.layer, modules[0])
        except Unmatched as reason:
            raise refusal(step.layer, reason) from None
        pieces += [Piece(step.layer, module) for module in modules]
    return pieces


def _with_padding(steps: Iterable[Step]) -> Iterator[tuple[Step, tuple[int, ...]]]:
    """Each step with the zeros that the layer before it adds, which torch makes part of it."""
    remaining = iter(steps)
    for step in remaining:
        layer = step.layer
        if type(layer) not in ZERO_PADDINGS:
            yield step, ()
            continue
        sides = [layer.padding] if type(layer) is layers.ZeroPadding1D else layer.padding
        padded = next(remaining, step)
        kind = _TORCH_CLASSES.get(type(padded.layer))
        if layer.data_format != "channels_last" or any(low != high for low, high in sides):
            raise refusal(layer, "it must pad both sides alike, with channels last")
        if kind is None or getattr(padded.layer, "padding", None) != "valid":
            raise refusal(layer, "a convolution or pooling with no padding must follow it")
        yield padded, tuple(low for low, _ in sides)


def _modules_for(step: Step, zeros: tuple[int, ...]) -> list[nn.Module]:
    layer, dims, channels = step.layer, len(step.shape) - 2, step.shape[-1]
    kind = type(layer)
    if kind is layers.Activation:
        return _activation(layer.activation, dims)
    if kind is layers.ReLU:
        require(layer, max_value=None, negative_slope=0, threshold=0)
        return [nn.ReLU()]
    if kind is layers.Dropout:
        require(layer, noise_shape=None)
        return [nn.Dropout(layer.rate).train(step.follows_mode)]
    if kind is layers.BatchNormalization:
        if layer.axis not in (-1, dims + 1):
            raise Unmatched("its channels must come last")
        norm = NORMS[max(dims, 1) - 1](channels, layer.epsilon, 1 - layer.momentum, layer.scale)
        return [norm.train(layer.trainable and step.follows_mode)]
    if kind in (layers.Dense, layers.Flatten, layers.Softmax) and dims:
        raise Unmatched("it must come after global pooling")
    if kind is layers.Flatten:
        return []
    if kind is layers.Softmax:
        require(layer, axis=-1)
        return [nn.Softmax(1)]
    if kind is layers.Dense:
        linear = nn.Linear(channels, layer.units, layer.use_bias)
        return [linear, *_activation(layer.activation, dims)]
    torch_kind = _TORCH_CLASSES.get(kind)
    if torch_kind is None or torch_kind in CHANNEL_DROPOUTS:
        raise Unmatched("this kind of layer is not supported")
    require(layer, data_format="channels_last")
    if torch_kind in GLOBAL_AVERAGE_POOLS + GLOBAL_MAX_POOLS:
        require(layer, keepdims=False)
        return [torch_kind(1)]
    if torch_kind in CONVS:
        require(layer, groups=1)
        conv = torch_kind(
            channels,
            layer.filters,
            layer.kernel_size,
            layer.strides,
            zeros or _conv_padding(layer),
            layer.dilation_rate,
            bias=layer.use_bias,
        )
        return [conv, *_activation(layer.activation, dims)]
    require(layer, padding="valid")
    if any(2 * pad > size for pad, size in zip(zeros, layer.pool_size, strict=False)):
        raise Unmatched("torch pads by at most half of a pooling window")
    return [torch_kind(*map(_as_torchvision, (layer.pool_size, layer.strides, zeros or (0,))))]


def _activation(function: Any, dims: int) -> list[nn.Module]:
    if function is keras.activations.linear:
        return []
    kind = _TORCH_ACTIVATIONS.get(function)
    if kind is None or (kind is nn.Softmax and dims):
        name = getattr(function, "__name__", function)
        raise Unmatched(f"its activation, {name}, is not supported there")
    return [nn.Softmax(1) if kind is nn.Softmax else kind()]


def _conv_padding(conv: keras.Layer) -> tuple[int, ...]:
    reach = [d * (k - 1) for d, k in zip(conv.dilation_rate, conv.kernel_size, strict=True)]
    if conv.padding == "valid":
        return (0,) * len(reach)
    if conv.padding != "same" or set(conv.strides) != {1} or any(r % 2 for r in reach):
        raise Unmatched(f"its padding, {conv.padding!r}, can differ between the two sides")
    return tuple(r // 2 for r in reach)


def _as_torchvision(sizes: tuple[int, ...]) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def _copy_weights(layer: keras.Layer, module: nn.Module) -> None:
    names = [variable.name for variable in layer.weights]
    # This is how LoRA, quantisation and batch renormalisation show.
    if names != list(keras_views(module)):
        raise Unmatched(f"torch has no module with its weights: {', '.join(names)}")
    module.to(getattr(torch, layer.variable_dtype))
    with torch.no_grad():
        for view, values in zip(keras_views(module).values(), layer.get_weights(), strict=True):
            view.copy_(torch.from_numpy(values.astype("float64")))
    for parameter, variable in zip(module.parameters(), layer.weights, strict=False):
        parameter.requires_grad_(layer.trainable and variable.trainable)
