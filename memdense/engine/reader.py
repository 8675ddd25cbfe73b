"""Checking modules one at a time, and collecting their tensors and settings.

Types are matched exactly, since a subclass may compute something else. This runs for every module
at every call, and is a sixth of a small input's inference, so it makes few calls of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..stock import has_global_hooks, is_reached_into, is_stock_class
from ..window import both_axes
from .guards import ORDINARY_TYPES
from .ops.operands import accumulator_dtype
from .part import Weights
from .running import Tracker
from .schedules.base import Outline
from .statistics import NormSettings

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_MISMATCH = "does not match its input's type, device or width"


class Unfusable(Exception):
    """The engine cannot prove that it gives what these modules give. The message says why."""


def _tensors(
    module: nn.Module, registry: Mapping[str, Tensor | None], *names: str
) -> list[Tensor | None]:
    # Attribute lookup is four times slower, but DataParallel's replicas offer nothing else.
    return [registry[name] if name in registry else getattr(module, name) for name in names]


class Reader:
    """Reads the modules of one part, whose input is `x` and whose convolutions are in `dtype`."""

    def __init__(self, x: Outline, dtype: torch.dtype) -> None:
        self.weights = Weights()
        self.x, self.dtype = x, dtype
        self._norm_dtypes = (dtype, accumulator_dtype(dtype))
        autocast = torch.is_autocast_enabled(x.device.type)
        self._filter_dtypes = self._norm_dtypes if autocast else (dtype,)
        self._compiling = torch.compiler.is_compiling()
        self._stock_classes: set[type] = set()
        self._buffers: set[object] = set()

    def exactly(self, kind: type[ModuleT], name: str, module: nn.Module | None) -> ModuleT:
        if type(module) is not kind:
            raise Unfusable(f"{name} is a {type(module).__name__}, not a {kind.__name__}")
        if kind not in self._stock_classes and is_stock_class(kind) and not has_global_hooks():
            self._stock_classes.add(kind)
        if kind not in self._stock_classes or is_reached_into(module):
            raise Unfusable(f"{name} has a hook or a replaced forward")
        return module

    def _usable(self, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> bool:
        return (
            type(tensor) in ORDINARY_TYPES
            and tensor.dtype in dtypes
            and tensor.device == self.x.device
            and tensor.layout is torch.strided
            and (self._compiling or not tensor.is_neg())  # An operator's call resolves it.
        )

    def conv(
        self, name: str, module: nn.Module | None, channels: int
    ) -> tuple[nn.Conv2d, torch.Size]:
        """The convolution, and the shape of its filters."""
        conv = self.exactly(nn.Conv2d, name, module)
        filters, bias = _tensors(conv, conv._parameters, "weight", "bias")
        assert filters is not None
        if bias is not None or conv.groups != 1:
            raise Unfusable(f"{name} is grouped" if bias is None else f"{name} has a bias")
        if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            raise Unfusable(f"{name} does not pad with a given number of zeros")
        shape = filters.shape if self._usable(filters, self._filter_dtypes) else torch.Size()
        if len(shape) != 4 or shape[0] == 0 or shape[1] != channels:
            raise Unfusable(f"{name} {_MISMATCH}")
        self.weights.filters.append(filters)
        return conv, shape

    def size_keeping_conv(self, name: str, module: nn.Module | None, channels: int) -> torch.Size:
        conv, shape = self.conv(name, module, channels)
        _, _, lines, columns = shape
        steps: tuple[Any, ...] = (conv.stride, conv.dilation, conv.padding)
        usual = ((1, 1), (1, 1), (lines // 2, columns // 2))
        if lines * columns % 2 == 0 or (steps != usual and tuple(map(both_axes, steps)) != usual):
            raise Unfusable(f"{name} is strided, dilated or padded unusually")
        return shape

    def norm(self, name: str, module: nn.Module | None, channels: int) -> None:
        norm = self.exactly(nn.BatchNorm2d, name, module)
        weight, bias = _tensors(norm, norm._parameters, "weight", "bias")
        mean, var = _tensors(norm, norm._buffers, "running_mean", "running_var")
        # The rules of `BatchNorm2d.forward` for which buffers it passes on.
        from_batch, batches = norm.training or (mean is None and var is None), None
        if norm.training and not norm.track_running_stats:
            mean = var = None
        elif norm.training:
            if mean is None:
                raise Unfusable(f"{name} tracks statistics without buffers")
            (batches,) = _tensors(norm, norm._buffers, "num_batches_tracked")
        vectors = (weight, bias, mean, var)
        self.add_norm(name, channels, vectors, from_batch, norm.momentum, norm.eps, batches)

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
        shape, dtypes, weights = (channels,), self._norm_dtypes, self.weights
        for vector in vectors:
            if vector is not None and not (
                self._usable(vector, dtypes) and vector.shape == shape and vector.is_contiguous()
            ):
                raise Unfusable(f"{name} {_MISMATCH}")
        if not eps > 0:
            raise Unfusable(f"{name} has an eps that is not positive")
        weight, bias, mean, var = vectors
        if not from_batch or mean is not None or var is not None:
            if mean is None or var is None or mean.requires_grad or var.requires_grad:
                raise Unfusable(f"{name} lacks running statistics or trains them")
            self._claim(name, (mean, var) if batches is None else (mean, var, batches))
            if from_batch:
                momentum = None if momentum is None else float(momentum)
                weights.trackers.append(Tracker(len(weights.norms), momentum, batches is not None))
                weights.tracked += [mean, var]
                weights.counters += [] if batches is None else [batches]
            else:
                weights.running += [mean, var]
        weights.norms.append(NormSettings(float(eps), bool(from_batch)))
        weights.weights.append(self._filled(channels, 1) if weight is None else weight)
        weights.biases.append(self._filled(channels, 0) if bias is None else bias)

    def _filled(self, channels: int, value: float) -> Tensor:
        return torch.full((channels,), value, dtype=self._norm_dtypes[1], device=self.x.device)

    def _claim(self, name: str, buffers: Sequence[Tensor]) -> None:
        """Updates are applied together at the end, so no other norm may depend on one."""
        for buffer in buffers:
            key = buffer if self._compiling else buffer.data_ptr()
            if key in self._buffers:
                raise Unfusable(f"{name} shares statistics with another norm")
            self._buffers.add(key)
