"""The Keras layers that do what one torch module does."""

from typing import Any

import keras
from keras import layers
from torch import nn

from .counterparts import (
    ACTIVATIONS,
    AVERAGE_POOLS,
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

# Said on every layer, so that the `image_data_format` of a user's keras.json changes nothing.
_CHANNELS_LAST = {"data_format": "channels_last"}


def layers_for(module: Any, dims: int, name: str, dtype: str) -> list[keras.Layer]:
    """The layers for an input of `dims` spatial dimensions. The last one holds any weights."""
    kind = type(module)
    common = {"name": name, "dtype": dtype}
    if kind is nn.Identity:
        return []
    if kind in ACTIVATIONS:
        require(module, approximate="none")
        if kind is nn.Softmax and (dims or module.dim not in (1, -1)):
            raise Unmatched("only a softmax over the classes is supported")
        return [layers.Activation(ACTIVATIONS[kind], **common)]
    if kind in NORMS:
        return [_norm(module, common)]
    if kind is nn.Dropout:
        return [layers.Dropout(module.p, **common)]
    if kind in (nn.Flatten, nn.Linear):
        if dims:
            raise Unmatched("it must come after global pooling")
        if kind is nn.Linear:
            return [layers.Dense(module.out_features, use_bias=module.bias is not None, **common)]
        require(module, start_dim=1, end_dim=-1)
        return []
    if kind not in KERAS_CLASSES:
        raise Unmatched("this kind of module is not supported")
    if not kind.__name__.endswith(f"{dims}d"):
        raise Unmatched(f"its input has {dims} spatial dimensions in Keras")
    if kind in CHANNEL_DROPOUTS:
        return [KERAS_CLASSES[kind](module.p, **common, **(_CHANNELS_LAST if dims > 1 else {}))]
    if kind in GLOBAL_AVERAGE_POOLS + GLOBAL_MAX_POOLS:
        require(module, return_indices=False)
        if set(_per_dimension(module.output_size, dims)) != {1}:
            raise Unmatched("only an output size of 1 is supported")
        return [KERAS_CLASSES[kind](**common, **_CHANNELS_LAST)]
    return (_conv if kind in CONVS else _pool)(module, dims, common | _CHANNELS_LAST)


def copy_weights(module: nn.Module, layer: keras.Layer) -> None:
    """Give a built `layer` the values of `module`, and freeze what is frozen there."""
    parameters = list(module.parameters(recurse=False))
    views = keras_views(module).values()
    # NumPy has no bfloat16, and float64 holds every type exactly.
    layer.set_weights([view.detach().cpu().double().numpy() for view in views])
    for variable, parameter in zip(layer.trainable_weights, parameters, strict=True):
        variable.trainable = parameter.requires_grad
    # Keras also stops the statistics of a BatchNormalization that is not `trainable`.
    if views and not layer.trainable_weights and not (type(module) in NORMS and module.training):
        layer.trainable = False


def _norm(norm: Any, common: dict[str, str]) -> keras.Layer:
    require(norm, track_running_stats=True)
    if norm.running_mean is None:
        raise Unmatched("it has no running statistics")
    if norm.momentum is None:
        raise Unmatched("Keras has no cumulative average; set its momentum to a number")
    return layers.BatchNormalization(
        momentum=1 - norm.momentum,
        epsilon=norm.eps,
        scale=norm.weight is not None,
        center=norm.bias is not None,
        **common,
    )


def _conv(conv: Any, dims: int, common: dict[str, str]) -> list[keras.Layer]:
    require(conv, padding_mode="zeros", groups=1)
    reach = tuple(d * (k - 1) for d, k in zip(conv.dilation, conv.kernel_size, strict=True))
    padding = {"valid": (0,) * dims}.get(conv.padding, conv.padding)
    # With a stride, Keras's "same" pads by the input's size and shifts the windows.
    same = padding == "same" or (
        any(padding) and set(conv.stride) == {1} and reach == tuple(2 * p for p in padding)
    )
    layer = KERAS_CLASSES[type(conv)](
        conv.weight.shape[0],
        conv.kernel_size,
        strides=conv.stride,
        padding="same" if same else "valid",
        dilation_rate=conv.dilation,
        use_bias=conv.bias is not None,
        **common,
    )
    return [layer] if same else [*_zeros(padding, common), layer]


def _pool(pool: Any, dims: int, common: dict[str, str]) -> list[keras.Layer]:
    require(pool, ceil_mode=False, return_indices=False, divisor_override=None)
    padding = _per_dimension(pool.padding, dims)
    if type(pool) in AVERAGE_POOLS and any(padding):
        require(pool, count_include_pad=True)
    if type(pool) in MAX_POOLS and set(_per_dimension(pool.dilation, dims)) != {1}:
        raise Unmatched("Keras has no dilated pooling")
    size, stride = _per_dimension(pool.kernel_size, dims), _per_dimension(pool.stride, dims)
    return [*_zeros(padding, common), KERAS_CLASSES[type(pool)](size, stride, **common)]


def _zeros(padding: tuple[int, ...], common: dict[str, str]) -> list[keras.Layer]:
    if not any(padding):
        return []
    sides = padding[0] if len(padding) == 1 else padding
    return [ZERO_PADDINGS[len(padding) - 1](sides, **common | {"name": f"{common['name']}_pad"})]


def _per_dimension(value: int | tuple[int, ...], dims: int) -> tuple[int, ...]:
    return (value,) * dims if isinstance(value, int) else tuple(value)
