"""Joining the Keras layers for a torch model's calls into a functional network."""

from functools import partial

import keras
from torch import nn

from .counterparts import (
    CHANNEL_DROPOUTS,
    CONVS,
    GLOBAL_AVERAGE_POOLS,
    GLOBAL_MAX_POOLS,
    MAX_POOLS,
    NORMS,
    Unmatched,
)
from .keras_layers import copy_weights, layers_for
from .names import concat_name, layer_name, relu_name
from .torch_graph import Call, calls_of, refusal, replay
from .torch_trial import require_same_result


def build_keras_model(model: nn.Module) -> keras.Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"to_keras takes a torch.nn.Module, not {type(model).__name__}")
    calls = calls_of(model)
    first = calls[0]
    if not isinstance(first.module, CONVS):
        raise refusal(first.path, type(first.module).__name__, "a convolution must come first")
    weight = first.module.weight
    dtype = str(weight.dtype).removeprefix("torch.")
    network = _Network((*[None] * (weight.dim() - 2), weight.shape[1]), dtype, model.training)
    for call in calls:
        try:
            network.add(call)
        except (Unmatched, ValueError) as reason:  # Keras refuses some settings itself.
            raise refusal(call.path, type(call.module).__name__, reason) from None
    try:
        require_same_result(model, partial(replay, calls), weight.shape[1], weight.dim() - 2)
    except Unmatched as reason:
        raise refusal("", type(model).__name__, reason) from reason.__cause__
    return keras.Model(network.results[0], network.results[-1], name="densenet")


class _Network:
    def __init__(self, shape: tuple[int | None, ...], dtype: str, training: bool) -> None:
        self.results = [keras.Input(shape, dtype=dtype, name="input")]
        self._dtype, self._training = dtype, training
        self._names = {"input"}
        self._parameters: set[nn.Parameter] = set()
        self._joined: dict[tuple[int, ...], keras.KerasTensor] = {}

    def add(self, call: Call) -> None:
        if call.module is None:
            self.results.append(self._join(call.inputs))
        else:
            self.results.append(self._apply(call.path, call.module, self.results[call.inputs[0]]))

    def _join(self, numbers: tuple[int, ...]) -> keras.KerasTensor:
        """As in `keras.applications`, each concatenation adds one tensor to the one before."""
        last = self.results[numbers[-1]]
        if len(numbers) == 1:
            return last
        if numbers not in self._joined:
            name = self._unique(concat_name(_maker(last).name))
            layer = keras.layers.Concatenate(name=name, dtype=self._dtype)
            self._joined[numbers] = layer([self._join(numbers[:-1]), last])
        return self._joined[numbers]

    def _apply(self, path: str, module: nn.Module, x: keras.KerasTensor) -> keras.KerasTensor:
        maker = _maker(x)
        self._check_mode(module)
        self._claim_parameters(module)
        layers = layers_for(module, x.ndim - 2, self._name(path, module, maker), self._dtype)
        # torch pads with minus infinity. Zeros give the same maxima only if nothing is negative.
        after_relu = getattr(maker, "activation", None) is keras.activations.relu
        if type(module) in MAX_POOLS and len(layers) > 1 and not after_relu:
            raise Unmatched("max pooling with padding must follow a ReLU")
        for layer in layers:
            x = layer(x)
        if layers:
            copy_weights(module, layers[-1])
        return x

    def _check_mode(self, module: nn.Module) -> None:
        is_norm = type(module) in NORMS
        has_mode = is_norm or type(module) in (nn.Dropout, *CHANNEL_DROPOUTS)
        frozen = not module.training and not any(p.requires_grad for p in module.parameters())
        if has_mode and module.training != self._training and not (is_norm and frozen):
            raise Unmatched(
                "its mode is not the model's, which Keras allows only for a frozen BatchNorm; "
                "call model.eval() first"
            )

    def _claim_parameters(self, module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            if parameter in self._parameters:
                raise Unmatched("its parameters are used twice")
            if str(parameter.dtype) != f"torch.{self._dtype}":
                raise Unmatched(f"it is {parameter.dtype}, and the stem is torch.{self._dtype}")
            self._parameters.add(parameter)

    def _name(self, path: str, module: nn.Module, maker: keras.Layer) -> str:
        if type(module) is nn.ReLU and isinstance(maker, keras.layers.BatchNormalization):
            return self._unique(relu_name(maker.name))
        if type(module) in GLOBAL_AVERAGE_POOLS:
            return self._unique("avg_pool")
        return self._unique("max_pool" if type(module) in GLOBAL_MAX_POOLS else layer_name(path))

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _maker(x: keras.KerasTensor) -> keras.Layer:
    return x._keras_history.operation
