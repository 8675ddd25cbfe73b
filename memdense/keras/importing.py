"""From Keras to torch, in three passes.

The Keras model is read as a chain of layer calls, by its connections and not by its names. Each
call becomes torch modules. These then replace the leaves of a DenseNet with the same tree.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import keras
import torch
from keras import layers
from torch import nn

from .._utils.strides import int_if_uniform
from ..densenet import DenseNet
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
    NoCounterpartError,
    keras_views,
    require,
)

_TORCH_CLASSES: dict[type, Any] = {layer: kind for kind, layer in KERAS_CLASSES.items()}
_TORCH_ACTIVATIONS = {function: kind for kind, function in ACTIVATIONS.items()}

_BASIC_LAYER_LENGTH = 4  # Norm, ReLU, conv and dropout. A bottleneck layer has more.


class _LayerCall(NamedTuple):
    """A layer and its input's shape. A concatenation's `branch` makes its new channels."""

    layer: keras.Layer
    shape: tuple[Any, ...]
    follows_mode: bool
    """False if it, or a model around it, is called with `training=False`."""
    branch: "list[_LayerCall] | None" = None


def _refusal(layer: keras.Operation, reason: object) -> ValueError:
    return ValueError(
        f"from_keras cannot reproduce {layer.name} ({type(layer).__name__}): {reason}"
    )


def _calls_of(model: keras.Model, follows_mode: bool = True) -> list[_LayerCall]:
    """The layers from `model`'s input to its output, with nested models opened."""
    has_graph = isinstance(model, keras.Function | keras.Sequential)
    if not (has_graph and type(model).call.__module__.startswith("keras.") and model.built):
        raise _refusal(model, "only a functional model or a built Sequential can be read")
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise _refusal(model, "it must have one input and one output")
    return _calls_between(model.inputs[0], model.outputs[0], model, follows_mode)


def _calls_between(
    start: keras.KerasTensor, end: keras.KerasTensor, owner: keras.Layer, follows_mode: bool
) -> list[_LayerCall]:
    calls: list[_LayerCall] = []
    while end is not start:
        # Keras has no public way to ask which of a layer's calls made a tensor.
        layer, index, _ = end._keras_history
        node = layer._inbound_nodes[index]
        if not node.input_tensors:
            raise _refusal(owner, "its second input must be computed from its first")
        if not isinstance(layer, keras.Layer):
            raise _refusal(
                layer, "it is an operation, not a layer. Pass the base alone, and do this in torch"
            )
        end, *others = node.input_tensors
        training = node.arguments.kwargs.get("training")
        if training:
            raise _refusal(layer, "it is called with training=True")
        follows = follows_mode and training is None
        if type(layer) is keras.layers.Concatenate and len(others) == 1:
            if layer.axis not in (-1, end.ndim - 1):
                raise _refusal(layer, "it must join channels, and they must come last")
            branch = _calls_between(end, others[0], layer, follows)
            calls.insert(0, _LayerCall(layer, end.shape, follows, branch))
        elif others:
            raise _refusal(layer, "only a concatenation of two tensors may have several inputs")
        elif isinstance(layer, keras.Model):
            calls[:0] = _calls_of(layer, follows)
        else:
            calls.insert(0, _LayerCall(layer, end.shape, follows))
    return calls


class _Converted(NamedTuple):
    """A Keras layer and its torch module. A concatenation has a `branch` and no module."""

    layer: keras.Layer
    module: nn.Module | None
    branch: "list[_Converted] | None" = None


def _convert_calls(calls: Iterable[_LayerCall]) -> list[_Converted]:
    converted: list[_Converted] = []
    for call, zeros in _with_padding(calls):
        if call.branch is not None:
            converted.append(_Converted(call.layer, None, _convert_calls(call.branch)))
            continue
        try:
            modules = _modules_for(call, zeros)
            # torch pads with minus infinity, which matches zeros only if nothing is negative.
            after_relu = bool(converted) and type(converted[-1].module) is nn.ReLU
            if zeros and type(modules[0]) in MAX_POOLS and not after_relu:
                raise NoCounterpartError("max pooling with padding must follow a ReLU")
            if call.layer.weights:
                _copy_weights(call.layer, modules[0])
        except NoCounterpartError as reason:
            raise _refusal(call.layer, reason) from None
        converted += [_Converted(call.layer, module) for module in modules]
    return converted


def _with_padding(calls: Iterable[_LayerCall]) -> Iterator[tuple[_LayerCall, tuple[int, ...]]]:
    """Each call with the padding of a ZeroPadding before it, which in torch is its argument."""
    remaining = iter(calls)
    for call in remaining:
        layer = call.layer
        if type(layer) not in ZERO_PADDINGS:
            yield call, ()
            continue
        sides = [layer.padding] if type(layer) is layers.ZeroPadding1D else layer.padding
        padded = next(remaining, call)
        kind = _TORCH_CLASSES.get(type(padded.layer))
        if layer.data_format != "channels_last" or any(low != high for low, high in sides):
            raise _refusal(layer, "it must pad both sides alike, with channels last")
        if kind is None or getattr(padded.layer, "padding", None) != "valid":
            raise _refusal(layer, "a convolution or pooling with no padding must follow it")
        yield padded, tuple(low for low, _ in sides)


def _modules_for(call: _LayerCall, zeros: tuple[int, ...]) -> list[nn.Module]:
    layer, dims, channels = call.layer, len(call.shape) - 2, call.shape[-1]
    kind = type(layer)
    if kind is layers.Activation:
        return _activation(layer.activation, dims)
    if kind is layers.ReLU:
        require(layer, max_value=None, negative_slope=0, threshold=0)
        return [nn.ReLU()]
    if kind is layers.Dropout:
        require(layer, noise_shape=None)
        return [nn.Dropout(layer.rate).train(call.follows_mode)]
    if kind is layers.BatchNormalization:
        if layer.axis not in (-1, dims + 1):
            raise NoCounterpartError("its channels must come last")
        norm = NORMS[max(dims, 1) - 1](channels, layer.epsilon, 1 - layer.momentum, layer.scale)
        return [norm.train(layer.trainable and call.follows_mode)]
    if kind in (layers.Dense, layers.Flatten, layers.Softmax) and dims:
        raise NoCounterpartError("it must come after global pooling")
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
        raise NoCounterpartError("this kind of layer is not supported")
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
        raise NoCounterpartError("torch pads by at most half of a pooling window")
    return [torch_kind(*map(int_if_uniform, (layer.pool_size, layer.strides, zeros or (0,))))]


def _activation(function: Any, dims: int) -> list[nn.Module]:
    if function is keras.activations.linear:
        return []
    kind = _TORCH_ACTIVATIONS.get(function)
    if kind is None or (kind is nn.Softmax and dims):
        name = getattr(function, "__name__", function)
        raise NoCounterpartError(f"its activation, {name}, is not supported there")
    return [nn.Softmax(1) if kind is nn.Softmax else kind()]


def _conv_padding(conv: keras.Layer) -> tuple[int, ...]:
    total_padding = [d * (k - 1) for d, k in zip(conv.dilation_rate, conv.kernel_size, strict=True)]
    if conv.padding == "valid":
        return (0,) * len(total_padding)
    if conv.padding != "same" or set(conv.strides) != {1} or any(r % 2 for r in total_padding):
        raise NoCounterpartError(f"its padding, {conv.padding!r}, can differ between the two sides")
    return tuple(r // 2 for r in total_padding)


def _copy_weights(layer: keras.Layer, module: nn.Module) -> None:
    names = [variable.name for variable in layer.weights]
    # LoRA, quantisation and batch renormalisation all add weights of other names.
    if names != list(keras_views(module)):
        raise NoCounterpartError(f"torch has no module with its weights: {', '.join(names)}")
    module.to(getattr(torch, layer.variable_dtype))
    with torch.no_grad():
        for view, values in zip(keras_views(module).values(), layer.get_weights(), strict=True):
            view.copy_(torch.from_numpy(values.astype("float64")))
    for parameter, variable in zip(module.parameters(), layer.weights, strict=False):
        parameter.requires_grad_(layer.trainable and variable.trainable)


def build_torch_model(source: keras.Model) -> nn.Module:
    if not isinstance(source, keras.Model):
        raise TypeError(f"from_keras takes a keras.Model, not {type(source).__name__}")
    calls = _calls_of(source)
    _check_weights(calls, [])
    converted = _convert_calls(calls)
    model = _skeleton(source, converted)
    remaining = iter(converted)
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
        raise _refusal(relu.layer, "a DenseNet has ReLU here")
    return _with_head(model, list(remaining))


def _check_weights(calls: Sequence[_LayerCall], seen: list[keras.Layer]) -> None:
    for layer, _, _, branch in calls:
        if layer.weights:
            if layer in seen:
                raise _refusal(layer, "its weights are used twice")
            seen.append(layer)
            own, stem = layer.variable_dtype, seen[0].variable_dtype
            if own != stem:
                raise _refusal(layer, f"its variables are {own}, and the stem's are {stem}")
        _check_weights(branch or (), seen)


def _skeleton(source: keras.Model, converted: Sequence[_Converted]) -> DenseNet:
    """A DenseNet with the right tree. Its widths do not matter, as every leaf is replaced."""
    runs = groupby(converted, lambda item: item.branch is not None)
    blocks = [list(run) for is_block, run in runs if is_block]
    if not blocks:
        raise _refusal(source, "it has no dense block")
    return DenseNet(
        growth_rate=1,
        block_config=[len(block) for block in blocks],
        num_init_features=1,
        bottleneck=len(blocks[0][0].branch or ()) > _BASIC_LAYER_LENGTH,
        stem="cifar" if any(item.branch for item in converted[:2]) else "imagenet",
        spatial_dims=len(source.inputs[0].shape) - 2,
    )


def _fill_layer(layer: Any, concatenation: _Converted) -> None:
    if concatenation.branch is None:
        raise _refusal(concatenation.layer, "a DenseNet has a dense layer here")
    branch = iter(concatenation.branch)
    _fill(layer, branch, concatenation.layer)
    for at, extra in enumerate(branch):
        if at or not isinstance(extra.module, nn.Dropout):
            raise _refusal(extra.layer, "only one dropout may follow a dense layer")
        layer.drop_rate, layer.training = extra.module.p, extra.module.training


def _fill(parent: nn.Module, converted: Iterator[_Converted], owner: keras.Layer) -> None:
    for name, _ in parent.named_children():
        _replace(parent, name, converted, owner)


def _replace(
    parent: nn.Module, name: str, converted: Iterator[_Converted], owner: keras.Layer
) -> None:
    kind = type(parent.get_submodule(name))
    layer, module, _ = _take(converted, kind.__name__, owner)
    if type(module) is not kind and not (kind in ACTIVATIONS and type(module) in ACTIVATIONS):
        raise _refusal(layer, f"a DenseNet has {kind.__name__} here")
    if isinstance(module, nn.ReLU):
        module.inplace = True  # As in memdense's models. It is safe after a BatchNorm.
    parent.add_module(name, module)


def _take(converted: Iterator[_Converted], wanted: str, owner: keras.Layer) -> _Converted:
    if (item := next(converted, None)) is None:
        raise _refusal(owner, f"it ends where a DenseNet has {wanted}")
    return item


def _with_head(model: DenseNet, head: Sequence[_Converted]) -> nn.Module:
    """`head` is all that follows the last ReLU."""
    children: OrderedDict[str, nn.Module] = OrderedDict(features=model.features, relu=nn.ReLU())
    if not head:
        return nn.Sequential(children)
    pool, *rest = [item.module for item in head if item.module is not None]
    if type(pool) not in GLOBAL_AVERAGE_POOLS + GLOBAL_MAX_POOLS:
        raise _refusal(head[0].layer, "a DenseNet has global pooling here")
    classifier = nn.Sequential(*rest) if len(rest) > 1 else rest[0] if rest else nn.Identity()
    if type(pool) in GLOBAL_MAX_POOLS:
        children.update(pool=pool, flatten=nn.Flatten(), classifier=classifier)
        return nn.Sequential(children)
    model.add_module("classifier", classifier)
    return model
