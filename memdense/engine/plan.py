"""Reading live modules into a part that the engine can run, or the reason why it cannot.

Nothing is cached: users replace, freeze, hook and prune modules between calls. `torch.compile`
traces this code, and so guards on all that it reads.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import BasicLayer, BottleneckLayer
from ..window import both_axes, window_of
from .ops.backends import Backend
from .ops.library import POOL
from .part import Part
from .reader import Reader, Unfusable
from .schedules.base import Outline
from .schedules.norm_relu import NormRelu
from .schedules.stage import Layer, Stage
from .schedules.stem import Stem

Named = tuple[str, nn.Module | None]

_LAYER_UNITS = {
    BottleneckLayer: (("norm1", "relu1", "conv1"), ("norm2", "relu2", "conv2")),
    BasicLayer: (("norm1", "relu1", "conv1"),),
}


def plan_stem(children: Sequence[Named], x: Outline, backend: Backend) -> Part:
    """A convolution, a BatchNorm, a ReLU and a max pooling, in that order."""
    conv, norm, relu, pool = children
    reader = Reader(x, _conv_dtype(x))
    convolution, shape = reader.conv(*conv, x.shape[-1])
    reader.norm(*norm, shape[0])
    reader.exactly(nn.ReLU, *relu)
    pooling = reader.exactly(nn.MaxPool2d, *pool)
    _require(not (pooling.ceil_mode or pooling.return_indices), pool[0], "has unusual settings")
    schedule = Stem(window_of(convolution, shape[2:]), window_of(pooling, pooling.kernel_size))
    fits = all(2 * pad <= size for size, pad in zip(*schedule.pool[::2], strict=True))
    _require(fits, pool[0], "pads by more than half its window")
    convolved = schedule.conv.output_size(x.shape[1:-1])
    sides = [*convolved, *schedule.pool.output_size(convolved)]
    _require(all(side > 0 for side in sides), "the input", "is too small for the stem")
    return Part(schedule, reader.weights, x, reader.dtype, backend, reader.weights.filters[0])


def plan_stage(
    block: nn.Module | None, transition: nn.Module | None, x: Outline, backend: Backend
) -> Part:
    """The children of a dense block and of the transition after it. Either may be None."""
    reader = Reader(x, _conv_dtype(x))
    width = x.shape[-1]
    layers: list[Layer] = []
    for name, module in block._modules.items() if block is not None else ():
        layers.append(_read_layer(reader, name, module, width))
        width = layers[-1].stop
    final_filters = None if transition is None else _read_transition(reader, transition, width)
    _require(len(reader.weights.norms) > 0, "the block", "has no layers")
    input_width = reader.weights.weights[0].shape[0]  # Unlike the input's, never symbolic.
    schedule = Stage(input_width, tuple(layers), transition is not None, keep_from=len(layers))
    return Part(schedule, reader.weights, x, reader.dtype, backend, final_filters)


def plan_norm_relu(
    x: Outline,
    vectors: Sequence[Tensor | None],
    training: bool,
    momentum: float,
    eps: float,
    backend: Backend,
) -> Part:
    """BatchNorm + ReLU from `weight`, `bias`, `running_mean` and `running_var`."""
    reader = Reader(x, x.dtype)
    reader.add_norm("bn_relu", x.shape[-1], vectors, training, momentum, eps)
    return Part(NormRelu(), reader.weights, x, x.dtype, backend)


def input_outline(x: Tensor) -> Outline:
    """A module's input as the planner takes it, with the channels last."""
    shape = tuple(x.shape)
    return Outline((*shape[:1], *shape[2:], *shape[1:2]), x.dtype, x.device)


def _require(condition: bool, name: str, complaint: str) -> None:
    if not condition:
        raise Unfusable(f"{name} {complaint}")


def _conv_dtype(x: Outline) -> torch.dtype:
    """The type that a convolution of `x` computes in."""
    _require(len(x.shape) == 4, "the input", "is not a batch of images")
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    dtype = torch.get_autocast_dtype(x.device.type)
    _require(x.dtype in (dtype, torch.float32), "the input", f"is {x.dtype} under {dtype} autocast")
    return dtype


def _read_layer(reader: Reader, name: str, module: nn.Module | None, width: int) -> Layer:
    kind = BasicLayer if type(module) is BasicLayer else BottleneckLayer
    layer = reader.exactly(kind, name, module)
    first, channels, children = len(reader.weights.norms), width, layer._modules
    try:
        for norm, relu, conv in _LAYER_UNITS[kind]:
            reader.norm(norm, children.get(norm), channels)
            reader.exactly(nn.ReLU, relu, children.get(relu))
            channels = reader.size_keeping_conv(conv, children.get(conv), channels)[0]
    except Unfusable as reason:
        # torch 2.11 cannot compile `from` with an exception of ours.
        raise Unfusable(f"{name}.{reason.args[0]}")  # noqa: B904
    _require(layer.drop_rate <= 1, name, "has a drop_rate above 1")
    drop_rate = max(float(layer.drop_rate), 0.0) if layer.training else 0.0
    start = reader.weights.weights[first].shape[0]
    return Layer(first, len(reader.weights.norms) - 1, start, start + channels, drop_rate)


def _read_transition(reader: Reader, transition: nn.Module, width: int) -> Tensor:
    children = list(transition._modules.items())
    _require(len(children) == 4, "the transition", "is not a norm, ReLU, convolution and pooling")
    norm, relu, conv, pooling = children
    reader.norm(*norm, width)
    reader.exactly(nn.ReLU, *relu)
    _require(reader.size_keeping_conv(*conv, width)[2:] == (1, 1), conv[0], "is not 1x1")
    pool = reader.exactly(nn.AvgPool2d, *pooling)
    steps = [both_axes(step) for step in (pool.kernel_size, pool.stride, pool.padding)]
    halves = steps == [(POOL, POOL), (POOL, POOL), (0, 0)] and not pool.ceil_mode
    _require(halves and pool.divisor_override is None, pooling[0], "is not a 2x2 average")
    _require(
        all(side >= POOL for side in reader.x.shape[1:-1]), "the input", "is too small to pool"
    )
    return reader.weights.filters[-1]
