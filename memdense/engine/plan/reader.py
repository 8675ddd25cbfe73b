"""Checking modules one at a time, and collecting their tensors and settings.

Types are matched exactly, since a subclass may compute something else. This runs for every module
whenever a plan is not cached, so it makes few calls of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._utils.dimensions import KINDS, Conv
from ..._utils.geometry import per_axis
from ..._utils.hooks import PatchChecker
from ..ops.backends.select import Backend
from ..ops.operands import accumulator_dtype
from ..ops.sync_group import SyncGroup
from ..schedules.base import Schedule, TensorSpec
from ..schedules.spec import GroupSpec
from ..schedules.stats import NormSpec
from ..schedules.variant import Variant
from .group import FusedGroup
from .guards import ORDINARY_TYPES
from .known import NORMS, NormKind, full_name
from .reason import FallbackReason, Unfusable, patched, require, with_article, wrong_class
from .segments import Named
from .sync import group_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_MISMATCH = "does not match its input's type, device or channels"
_USUAL_NORM = NormKind(axes=None)


def _tensors(
    module: nn.Module, registry: Mapping[str, Tensor | None], *names: str
) -> list[Tensor | None]:
    # Attribute lookup is four times slower, but DataParallel's replicas offer nothing else.
    own = module.__dict__
    return [registry[n] if n in registry and n not in own else getattr(module, n) for n in names]


class Reader:
    """Reads the modules of one group, whose input is `x` and whose convolutions are in `dtype`."""

    def __init__(self, x: TensorSpec, dtype: torch.dtype) -> None:
        self.conv_weights: list[Tensor] = []
        self.bn_weights: list[Tensor] = []
        self._bn_biases: list[Tensor] = []
        self._conv_biases: list[Tensor] = []
        self._bias_places: list[tuple[int, int | None]] = []  # As `Variant.biases`.
        self._norms: list[NormSpec] = []
        self._running: list[Tensor] = []
        self._tracked: list[Tensor] = []
        self._counters: list[Tensor] = []
        self._process_group: str | None = None
        self._frozen_dtype: torch.dtype | None = None
        self.x, self.dtype, self.axes = x, dtype, len(x.shape) - 2
        self.name = ""  # Of the module that was taken last.
        self._calls: list[Named] = []  # Reversed: the next module is at the end.
        self._norm_dtypes = (dtype, accumulator_dtype(dtype))
        autocast = torch.is_autocast_enabled(x.device.type)
        self._conv_dtypes = self._norm_dtypes if autocast else (dtype,)
        self._compiling = torch.compiler.is_compiling()
        self._checker = PatchChecker()
        self._buffers: set[object] = set()
        self._batch_norms = 0

    def group(
        self,
        schedule: Schedule,
        backend: Backend,
        widths: tuple[int, ...] = (),
        readers: tuple[int, ...] = (),
    ) -> FusedGroup:
        """All that has been read, to be run by `schedule`. The last two are a `Variant`'s."""
        sync = None if self._process_group is None else SyncGroup(self._process_group)
        variant = Variant(tuple(self._bias_places), widths, readers)
        spec = GroupSpec(schedule, tuple(self._norms), self.dtype, backend, sync, variant)
        params = self.conv_weights + self._conv_biases + self.bn_weights + self._bn_biases
        buffers = (self._running, self._tracked, self._counters)
        return FusedGroup(spec, self.x, params, *buffers, self._frozen_dtype)

    def start(self, calls: Sequence[Named]) -> None:
        self._calls = list(calls)[::-1]

    def has_more(self) -> bool:
        calls = self._calls
        while calls and type(calls[-1][1]) is nn.Identity:
            self._pop()
        return len(calls) > 0

    def finish(self) -> None:
        if self.has_more():
            name, module = self._calls[-1]
            cause = f"is {with_article(type(module).__name__)} where nothing should follow"
            raise Unfusable(FallbackReason(name, cause))

    def _pop(self) -> nn.Module:
        self.name, module = self._calls.pop()
        if module is not None and not self._checker.is_unpatched(module):
            raise Unfusable(patched(self.name, module))
        return module

    def _next(self, wanted: type[nn.Module]) -> nn.Module:
        calls = self._calls
        if not calls:
            raise Unfusable(FallbackReason(self.name, f"has no {wanted.__name__} after it"))
        module = self._pop()
        # timm's norms have an Identity before their activation.
        skipped = type(module) is nn.Identity and len(calls) > 0 and type(calls[-1][1]) is wanted
        return self._pop() if skipped else module

    def take(self, kind: type[ModuleT]) -> ModuleT:
        module = self._next(kind)
        if type(module) is not kind:
            raise Unfusable(wrong_class(self.name, module, kind.__name__))
        return module

    def require(self, condition: bool, cause: str) -> None:
        require(condition, self.name, cause)

    def _usable(self, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> bool:
        return (
            type(tensor) in ORDINARY_TYPES
            and tensor.dtype in dtypes
            and tensor.device == self.x.device
            and tensor.layout is torch.strided
            and (self._compiling or not tensor.is_neg())  # A custom op resolves negation.
        )

    def conv(self, channels: int) -> tuple[Conv, torch.Size]:
        """The convolution, and the shape of its weight."""
        conv = self.take(KINDS[self.axes].conv)
        conv_weight, bias = _tensors(conv, conv._parameters, "weight", "bias")
        assert conv_weight is not None
        if conv.groups != 1 or conv.padding_mode != "zeros":
            raise Unfusable(FallbackReason(self.name, "is grouped, or not padded by zeros"))
        shape = conv_weight.shape if self._usable(conv_weight, self._conv_dtypes) else torch.Size()
        if len(shape) != self.axes + 2 or shape[0] == 0 or shape[1] != channels:
            raise Unfusable(FallbackReason(self.name, _MISMATCH))
        if bias is not None:
            self.require(
                self._usable(bias, self._conv_dtypes) and bias.shape == shape[:1], _MISMATCH
            )
            self._conv_biases.append(bias)
            self._bias_places.append((len(self.conv_weights), None))
        self.conv_weights.append(conv_weight)
        return conv, shape

    def bn_relu_after_conv(self, channels: int) -> None:
        """For a norm that alone reads the last convolution, and so can take over its bias."""
        conv = len(self.conv_weights) - 1
        if self._bias_places and self._bias_places[-1][0] == conv:
            self._bias_places[-1] = conv, len(self._norms)
        self.bn_relu(channels)

    def size_keeping_conv(self, channels: int) -> torch.Size:
        conv, shape = self.conv(channels)
        size, ones = tuple(shape)[2:], (1,) * self.axes
        padding: Any = conv.padding
        if isinstance(padding, str):
            padding = tuple([side // 2 if padding == "same" else 0 for side in size])
        steps: tuple[Any, ...] = (conv.stride, conv.dilation, padding)
        # No padding keeps the size under an even kernel.
        usual = (ones, ones, tuple([side // 2 if side % 2 else -1 for side in size]))
        if steps != usual and tuple([per_axis(step, self.axes) for step in steps]) != usual:
            raise Unfusable(FallbackReason(self.name, "is strided, dilated or padded unusually"))
        return shape

    def norm(self, channels: int) -> None:
        usual = KINDS[self.axes].norm
        norm: Any = self._next(usual)
        name = self.name
        kind = _USUAL_NORM if type(norm) is usual else NORMS.get(full_name(type(norm)))
        if kind is None or (kind.axes is not None and kind.axes != self.axes):
            raise Unfusable(wrong_class(name, norm, usual.__name__))
        if kind.activates:
            inner = [(child, norm._modules.get(child)) for child in ("act", "drop")]
            self._calls += [(f"{name}.{child}", module) for child, module in inner]
        weight, bias = _tensors(norm, norm._parameters, "weight", "bias")
        mean, var = _tensors(norm, norm._buffers, "running_mean", "running_var")
        if kind.frozen:
            self.add_norm(name, channels, (weight, bias, mean, var), False, None, norm.eps)
            self._frozen_dtype = norm.weight.dtype
            return
        # The rules of `BatchNorm2d.forward` for which buffers it passes on.
        use_batch_stats, batches = norm.training or (mean is None and var is None), None
        if norm.training and not norm.track_running_stats:
            mean = var = None
        elif norm.training:
            if mean is None:
                raise Unfusable(FallbackReason(name, "tracks statistics without buffers"))
            (batches,) = _tensors(norm, norm._buffers, "num_batches_tracked")
        if use_batch_stats:
            self._join(group_of(norm) if kind.synced else None)
        vectors = (weight, bias, mean, var)
        self.add_norm(name, channels, vectors, use_batch_stats, norm.momentum, norm.eps, batches)

    def bn_relu(self, channels: int) -> None:
        self.norm(channels)
        self.take(nn.ReLU)

    def _join(self, group: str | None) -> None:
        """Batch stats are shared, so a group's norms must all span the same ranks."""
        if self._batch_norms and group != self._process_group:
            cause = "is synchronised with other processes than the norm before it"
            raise Unfusable(FallbackReason(self.name, cause, "give all norms one process group"))
        self._process_group = group
        self._batch_norms += 1

    def add_norm(
        self,
        name: str,
        channels: int,
        vectors: Sequence[Tensor | None],
        use_batch_stats: bool,
        momentum: float | None,
        eps: float,
        batches: Tensor | None = None,
    ) -> None:
        """Take the arguments of one `F.batch_norm` call."""
        shape, dtypes = (channels,), self._norm_dtypes
        for vector in vectors:
            if vector is not None and not (
                self._usable(vector, dtypes) and vector.shape == shape and vector.is_contiguous()
            ):
                raise Unfusable(FallbackReason(name, _MISMATCH))
        if not eps > 0:
            raise Unfusable(FallbackReason(name, "has an eps that is not positive"))
        weight, bias, mean, var = vectors
        bn_weight = self._filled(channels, 1) if weight is None else weight
        spec = NormSpec(bn_weight.shape[0], float(eps), bool(use_batch_stats))
        if not use_batch_stats or mean is not None or var is not None:
            if mean is None or var is None or mean.requires_grad or var.requires_grad:
                raise Unfusable(FallbackReason(name, "lacks running statistics or trains them"))
            self._claim(name, (mean, var) if batches is None else (mean, var, batches))
            if use_batch_stats:
                momentum = None if momentum is None else float(momentum)
                spec = spec._replace(tracks=True, counts=batches is not None, momentum=momentum)
                self._tracked += [mean, var]
                self._counters += [] if batches is None else [batches]
            else:
                self._running += [mean, var]
        self._norms.append(spec)
        self.bn_weights.append(bn_weight)
        self._bn_biases.append(self._filled(channels, 0) if bias is None else bias)

    def _filled(self, channels: int, value: float) -> Tensor:
        return torch.full((channels,), value, dtype=self._norm_dtypes[1], device=self.x.device)

    def _claim(self, name: str, buffers: Sequence[Tensor]) -> None:
        """Running stats are updated together at the end, so no two norms may share them."""
        for buffer in buffers:
            key = buffer if self._compiling else buffer.data_ptr()
            if key in self._buffers:
                raise Unfusable(FallbackReason(name, "shares statistics with another norm"))
            self._buffers.add(key)
