"""Reading a Keras model as a chain of layers, by its connections and not by its names."""

from typing import Any, NamedTuple

import keras


class Step(NamedTuple):
    """A layer and the shape it takes. A concatenation has the steps that make its new channels."""

    layer: keras.Layer
    shape: tuple[Any, ...]
    follows_mode: bool
    """False if it, or a model around it, is called with `training=False`."""
    branch: "list[Step] | None" = None


def refusal(layer: keras.Operation, reason: object) -> ValueError:
    return ValueError(
        f"from_keras cannot reproduce {layer.name} ({type(layer).__name__}): {reason}"
    )


def steps_of(model: keras.Model, follows_mode: bool = True) -> list[Step]:
    """The layers from `model`'s input to its output, with nested models opened."""
    has_graph = isinstance(model, keras.Function | keras.Sequential)
    if not (has_graph and type(model).call.__module__.startswith("keras.") and model.built):
        raise refusal(model, "only a functional model or a built Sequential can be read")
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise refusal(model, "it must have one input and one output")
    return _steps_between(model.inputs[0], model.outputs[0], model, follows_mode)


def _steps_between(
    start: keras.KerasTensor, end: keras.KerasTensor, owner: keras.Layer, follows_mode: bool
) -> list[Step]:
    steps: list[Step] = []
    while end is not start:
        # Keras has no public way to ask which of a layer's calls made a tensor.
        layer, call, _ = end._keras_history
        node = layer._inbound_nodes[call]
        if not node.input_tensors:
            raise refusal(owner, "its second input must be computed from its first")
        if not isinstance(layer, keras.Layer):
            raise refusal(
                layer, "it is an operation, not a layer. Pass the base alone, and do this in torch"
            )
        end, *others = node.input_tensors
        training = node.arguments.kwargs.get("training")
        if training:
            raise refusal(layer, "it is called with training=True")
        follows = follows_mode and training is None
        if type(layer) is keras.layers.Concatenate and len(others) == 1:
            if layer.axis not in (-1, end.ndim - 1):
                raise refusal(layer, "it must join channels, and they must come last")
            branch = _steps_between(end, others[0], layer, follows)
            steps.insert(0, Step(layer, end.shape, follows, branch))
        elif others:
            raise refusal(layer, "only a concatenation of two tensors may have several inputs")
        elif isinstance(layer, keras.Model):
            steps[:0] = steps_of(layer, follows)
        else:
            steps.insert(0, Step(layer, end.shape, follows))
    return steps
