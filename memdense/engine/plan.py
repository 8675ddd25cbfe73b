"""Reading live modules into a part that the engine can run, or the reason why it cannot.

Nothing is cached: users replace, freeze, hook and prune modules between calls. Types are matched
exactly, since a subclass may compute something else.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from ..layers import BasicLayer, BottleneckLayer
from ..stock import is_stock
from .guards import is_ordinary
from .ops.library import POOL, Window
from .ops.operands import Moments, accumulator_dtype
from .part import Part, Weights
from .running import Tracker
from .schedules.base import NormSpec
from .schedules.norm_relu import NormRelu
from .schedules.stage import Layer, Stage
from .schedules.stem import Stem

ModuleT = TypeVar("ModuleT", bound=nn.Module)
Named = tuple[str, nn.Module | None]

_LAYER_UNITS = {
    BottleneckLayer: (("norm1", "relu1", "conv1"), ("norm2", "relu2", "conv2")),
    BasicLayer: (("norm1", "relu1", "conv1"),),
}


class Unfusable(Exception):
    """The engine cannot prove that it gives what these modules give. The message says why."""


def plan_stem(children: Sequence[Named], x: Tensor) -> Part:
    """A convolution, a BatchNorm, a ReLU and a max pooling, in that order."""
    conv, norm, relu, pool = children
    reader = _Reader(x, _conv_dtype(x))
    filters, conv_window = reader.conv(conv, x.shape[1])
    reader.norm(norm, len(filters))
    _exactly(nn.ReLU, relu)
    pooling = _exactly(nn.MaxPool2d, pool)
    _require(not (pooling.ceil_mode or pooling.return_indices), pool[0], "has unusual settings")
    steps = (pooling.kernel_size, pooling.stride, pooling.padding, pooling.dilation)
    schedule = Stem(conv_window, Window(*map(_pair, steps)))
    return Part(schedule, reader.weights, reader.dtype, filters)


def plan_stage(block: nn.Module | None, transition: nn.Module | None, x: Tensor) -> Part:
    """The children of a dense block and of the transition after it. Either may be None."""
    reader = _Reader(x, _conv_dtype(x))
    width = x.shape[1]
    layers: list[Layer] = []
    for named in block._modules.items() if block is not None else ():
        layers.append(_read_layer(reader, named, width))
        width = layers[-1].writes.stop
    final_filters = None if transition is None else _read_transition(reader, transition, width)
    _require(bool(reader.weights.specs), "the block", "has no layers")
    schedule = Stage(x.shape[1], tuple(layers), transition is not None)
    return Part(schedule, reader.weights, reader.dtype, final_filters)


def plan_norm_relu(
    x: Tensor,
    vectors: Sequence[Tensor | None],
    training: bool,
    momentum: float,
    eps: float,
) -> Part:
    """BatchNorm + ReLU from `weight`, `bias`, `running_mean` and `running_var`."""
    reader = _Reader(x, x.dtype)
    reader.add_norm("bn_relu", x.shape[1], vectors, training, momentum, eps)
    return Part(NormRelu(), reader.weights, x.dtype)


def _require(condition: bool, name: str, complaint: str) -> None:
    if not condition:
        raise Unfusable(f"{name} {complaint}")


def _exactly(kind: type[ModuleT], named: Named) -> ModuleT:
    name, module = named
    if type(module) is not kind:
        raise Unfusable(f"{name} is a {type(module).__name__}, not a {kind.__name__}")
    _require(is_stock(module), name, "has a hook or a replaced forward")
    return module


def _tensor(module: nn.Module, name: str) -> Tensor | None:
    # Attribute lookup is four times slower, but DataParallel's replicas offer nothing else.
    for registry in (module._parameters, module._buffers):
        if name in registry:
            return registry[name]
    found: Tensor | None = getattr(module, name)
    return found


def _conv_dtype(x: Tensor) -> torch.dtype:
    """The type that a convolution of `x` computes in."""
    _require(x.dim() == 4, "the input", "is not a batch of images")
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    dtype = torch.get_autocast_dtype(x.device.type)
    _require(x.dtype in (dtype, torch.float32), "the input", f"is {x.dtype} under {dtype} autocast")
    return dtype


class _Reader:
    """Checks modules one at a time and collects their weights."""

    def __init__(self, x: Tensor, dtype: torch.dtype) -> None:
        self.weights = Weights()
        self.x, self.dtype = x, dtype
        self._device = x.device
        self._norm_dtypes = (dtype, accumulator_dtype(dtype))
        autocast = torch.is_autocast_enabled(x.device.type)
        self._filter_dtypes = self._norm_dtypes if autocast else (dtype,)
        self._tracked: set[int] = set()

    def _usable(self, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> bool:
        return is_ordinary(tensor) and tensor.dtype in dtypes and tensor.device == self._device

    def conv(self, named: Named, channels: int) -> tuple[Tensor, Window]:
        name, conv = named[0], _exactly(nn.Conv2d, named)
        filters = _tensor(conv, "weight")
        assert filters is not None
        _require(_tensor(conv, "bias") is None, name, "has a bias")
        _require(conv.groups == 1, name, "is grouped")
        if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            raise Unfusable(f"{name} does not pad with a given number of zeros")
        fits = self._usable(filters, self._filter_dtypes) and filters.shape[1] == channels
        _require(
            fits and len(filters) > 0, name, "does not match its input's type, device or width"
        )
        self.weights.filters.append(filters)
        steps = (conv.stride, conv.padding, conv.dilation)
        return filters, Window(tuple(filters.shape[2:]), *map(_pair, steps))

    def norm(self, named: Named, channels: int) -> None:
        norm = _exactly(nn.BatchNorm2d, named)
        tracks = norm.training and norm.track_running_stats
        # The rules of `BatchNorm2d.forward` for which buffers it passes on.
        weight, bias, mean, var = (
            _tensor(norm, key) for key in ("weight", "bias", "running_mean", "running_var")
        )
        from_batch = norm.training or (mean is None and var is None)
        if norm.training and not tracks:
            mean = var = None
        _require(mean is not None or not tracks, named[0], "tracks statistics without buffers")
        batches = _tensor(norm, "num_batches_tracked") if tracks else None
        vectors = (weight, bias, mean, var)
        self.add_norm(named[0], channels, vectors, from_batch, norm.momentum, norm.eps, batches)

    def add_norm(
        self,
        name: str,
        channels: int,
        vectors: Sequence[Tensor | None],
        from_batch: bool,
        momentum: float | None,
        eps: float,
        batches: Tensor | None = None,
    ) -> None:
        """Take the arguments of one `F.batch_norm` call."""
        for vector in vectors:
            fits = vector is None or (
                self._usable(vector, self._norm_dtypes)
                and vector.shape == (channels,)
                and vector.is_contiguous()
            )
            _require(fits, name, "does not match its input's type, device or width")
        _require(eps > 0, name, "has an eps that is not positive")
        weight, bias, mean, var = vectors
        running = None
        if not from_batch or mean is not None or var is not None:
            if mean is None or var is None or mean.requires_grad or var.requires_grad:
                raise Unfusable(f"{name} lacks running statistics or trains them")
            # Updates are applied together at the end, so no other norm may depend on one.
            addresses = {b.data_ptr() for b in (mean, var, batches) if b is not None}
            _require(not addresses & self._tracked, name, "shares statistics with another norm")
            self._tracked |= addresses
            if from_batch:
                position = len(self.weights.specs)
                self.weights.trackers.append(Tracker(position, mean, var, batches, momentum))
            else:
                running = Moments(mean, var)
        if weight is None:
            weight = self.x.new_ones(channels, dtype=self._norm_dtypes[1])
        if bias is None:
            bias = self.x.new_zeros(channels, dtype=self._norm_dtypes[1])
        self.weights.specs.append(NormSpec(weight, bias, eps, running))

    def norm_relu_conv(self, children: Sequence[Named], channels: int) -> Tensor:
        norm, relu, conv = children
        self.norm(norm, channels)
        _exactly(nn.ReLU, relu)
        filters, window = self.conv(conv, channels)
        keeps_size = window == Window.keeping_size(filters) and all(n % 2 for n in window.size)
        _require(keeps_size, conv[0], "is strided, dilated or padded unusually")
        return filters


def _read_layer(reader: _Reader, named: Named, width: int) -> Layer:
    name, module = named
    kind = BasicLayer if type(module) is BasicLayer else BottleneckLayer
    layer = _exactly(kind, named)
    first, channels = len(reader.weights.specs), width
    for unit in _LAYER_UNITS[kind]:
        children = [(f"{name}.{key}", layer._modules.get(key)) for key in unit]
        channels = len(reader.norm_relu_conv(children, channels))
    _require(layer.drop_rate <= 1, name, "has a drop_rate above 1")
    drop_rate = max(layer.drop_rate, 0.0) if layer.training else 0.0
    return Layer(first, len(reader.weights.specs) - 1, slice(width, width + channels), drop_rate)


def _read_transition(reader: _Reader, transition: nn.Module, width: int) -> Tensor:
    children = list(transition._modules.items())
    _require(len(children) == 4, "the transition", "is not a norm, ReLU, convolution and pooling")
    filters = reader.norm_relu_conv(children[:3], width)
    _require(filters.shape[2:] == (1, 1), children[2][0], "is not 1x1")
    pool = _exactly(nn.AvgPool2d, children[3])
    steps = (_pair(pool.kernel_size), _pair(pool.stride), _pair(pool.padding))
    halves = steps == (_pair(POOL), _pair(POOL), (0, 0)) and not pool.ceil_mode
    _require(halves and pool.divisor_override is None, children[3][0], "is not a 2x2 average")
    _require(min(reader.x.shape[2:]) >= POOL, "the input", "is too small to pool")
    return filters
