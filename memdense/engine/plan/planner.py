"""Planning: which segments form each fused group, and with which schedule."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._utils.dimensions import KINDS
from ..._utils.geometry import Window, window_of
from ..ops.aten import Pool, pooled_size
from ..ops.backends.select import Backend
from ..schedules.base import TensorSpec
from ..schedules.block import BlockSchedule, LayerSpec
from ..schedules.norm import NormSchedule
from ..schedules.stem import StemSchedule
from ..schedules.transition import TransitionSchedule
from .group import FusedGroup
from .keep_policy import choose_kept
from .reader import Reader
from .reason import FallbackReason, Unfusable, require
from .segments import EngineOptions, Segment


class Plan:
    """Fused groups that run one after another, and the segments after them.

    The first of `rest`, if there is any, is not fused. The other arguments have an item per group.
    """

    def __init__(
        self,
        groups: list[FusedGroup],
        rest: list[Segment],
        options: Sequence[EngineOptions] = (),
        x_requires_grad: bool = False,
    ) -> None:
        self.groups, self.rest, self.options = groups, rest, options
        self.x_requires_grad = x_requires_grad
        self.needs_backward: list[bool] = []  # False for leading groups that no gradient reaches.
        trains = x_requires_grad
        for group in groups:
            trains = trains or any(param.requires_grad for param in group.params)
            self.needs_backward.append(trains and torch.is_grad_enabled())
        self._keeping: dict[bool, list[FusedGroup]] = {}

    @property
    def trained(self) -> slice:
        """The groups that backward goes through: all but any leading ones that it never reaches."""
        return slice(self.needs_backward.count(False), None)

    def keeping(self, accumulating: bool) -> list[FusedGroup]:
        """`groups`, each keeping for backward the bottlenecks that `recompute` allows it."""
        if accumulating not in self._keeping:
            modes = [options.recompute for options in self.options]
            kept = choose_kept(self.groups, modes, self.needs_backward, accumulating)
            self._keeping[accumulating] = kept
        return self._keeping[accumulating]


def plan_ahead(segments: list[Segment], x: TensorSpec, x_requires_grad: bool) -> Plan:
    """Fuse from the first segment up to one that cannot be."""
    groups: list[FusedGroup] = []
    options: list[EngineOptions] = []
    reason = None
    # A block whose channels have to be put back into the plain order ends the plan.
    while segments and not reason and not (groups and groups[-1].reversed_widths):
        group, length, reason = plan_group(segments, x)
        if group is None:
            break
        if groups and groups[-1].returns_buffer:
            groups[-1] = _owning_its_grad(groups[-1])
        groups.append(group)
        options.append(segments[0].options)
        segments, x = segments[length:], group.output()
    rest = [segments[0].blocked_by(reason), *segments[1:]] if reason else segments
    return Plan(groups, rest, options, x_requires_grad)


def _owning_its_grad(group: FusedGroup) -> FusedGroup:
    """For a block whose output only the next group sees."""
    block = group.spec.schedule
    assert isinstance(block, BlockSchedule)
    return replace(group, spec=group.spec._replace(schedule=replace(block, owns_grad=True)))


class GroupPlan(NamedTuple):
    """`group` stands for the first `length` segments. `reason` is why the next is not fused."""

    group: FusedGroup | None
    length: int
    reason: FallbackReason | None = None


def plan_group(segments: Sequence[Segment], x: TensorSpec) -> GroupPlan:
    """Fuse as many segments as one group can hold: the stem, or dense layers and a transition."""
    first = segments[0]
    if first.reason or first.role in ("pooling", "other"):
        return GroupPlan(None, 0, first.reason)
    try:
        reader = Reader(x, x.dtype if first.role == "norm" else _conv_dtype(x))
        if first.role == "stem":
            return GroupPlan(_read_stem(reader, first), 1)
        if first.role == "norm":
            return GroupPlan(_read_norm(reader, first), 1)
    except Unfusable as refusal:
        return GroupPlan(None, 0, refusal.args[0].under(first.prefix))
    return _plan_block(reader, segments)


def plan_bn_relu(
    input: Tensor,
    vectors: Sequence[Tensor | None],
    training: bool,
    momentum: float,
    eps: float,
    backend: Backend,
) -> Plan:
    """BatchNorm + ReLU from `weight`, `bias`, `running_mean` and `running_var`."""
    x = input_spec(input)
    reader = Reader(x, x.dtype)
    reader.add_norm("bn_relu", x.shape[-1], vectors, training, momentum, eps)
    options = EngineOptions(backend, "auto", "never")
    return Plan([reader.group(NormSchedule(), backend)], [], [options], input.requires_grad)


def input_spec(x: Tensor, *others: Tensor) -> TensorSpec:
    """A module's input, concatenated with any `others`, with the channels last."""
    shape, dtype = tuple(x.shape), x.dtype
    channels = shape[1:2]
    for other in others:
        channels, dtype = (channels[0] + other.shape[1],), torch.promote_types(dtype, other.dtype)
    return TensorSpec((*shape[:1], *shape[2:], *channels), dtype, x.device)


def _conv_dtype(x: TensorSpec) -> torch.dtype:
    """The type that a convolution of `x` computes in."""
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    dtype = torch.get_autocast_dtype(x.device.type)
    cause = f"is {x.dtype} under {dtype} autocast"
    require(x.dtype in (dtype, torch.float32), "the input", cause, "pass float32")
    return dtype


def _start(reader: Reader, segment: Segment) -> None:
    require(reader.axes in KINDS, "the input", "is not a batch of signals, images or volumes")
    assert segment.calls is not None
    reader.start(segment.calls)


def _read_norm(reader: Reader, segment: Segment) -> FusedGroup:
    _start(reader, segment)
    reader.norm(reader.x.shape[-1])
    if relu := reader.has_more():
        reader.take(nn.ReLU)
    reader.finish()
    return reader.group(NormSchedule(relu), segment.options.backend)


def _read_stem(reader: Reader, segment: Segment) -> FusedGroup:
    """A convolution, a BatchNorm, a ReLU and any max pooling, in that order."""
    _start(reader, segment)
    x, axes = reader.x, reader.axes
    conv, shape = reader.conv(x.shape[-1])
    reader.require(not isinstance(conv.padding, str), "is not padded by a number of zeros")
    reader.bn_relu_after_conv(shape[0])
    window = None
    if reader.has_more():
        pool = reader.take(KINDS[axes].max_pool)
        reader.require(not (pool.ceil_mode or pool.return_indices), "has unusual settings")
        window = window_of(pool, pool.kernel_size, axes)
        fits = all(2 * pad <= size for size, pad in zip(*window[::2], strict=True))
        reader.require(fits, "pads by more than half its window")
    reader.finish()
    stem = StemSchedule(window_of(conv, tuple(shape)[2:], axes), window)
    convolved = stem.conv.output_size(x.shape[1:-1])
    sides = [*convolved, *(window.output_size(convolved) if window else ())]
    require(all(side > 0 for side in sides), "the input", "is too small for the stem")
    return reader.group(stem, segment.options.backend)


def _plan_block(reader: Reader, segments: Sequence[Segment]) -> GroupPlan:
    layers: list[LayerSpec] = []
    in_channels = reader.x.shape[-1]
    pool: Pool = ()  # Empty until a transition has been read.
    for segment in segments:
        same_block = segment.role == "layer" and not (layers and segment.opens_block)
        if pool or segment.reason or not (same_block or segment.role == "transition"):
            break
        try:
            _start(reader, segment)
            if segment.role == "transition":
                pool = _read_transition(reader, in_channels)
            else:
                layers.append(_read_layer(reader, segment, in_channels))
                in_channels = layers[-1].stop
        except Unfusable as refusal:
            # The reader holds some of this segment's tensors, so those before it are read again.
            before = _plan_block(Reader(reader.x, reader.dtype), segments[: len(layers)])
            return GroupPlan(before.group, before.length, refusal.args[0].under(segment.prefix))
    if not (layers or pool):
        return GroupPlan(None, 0)
    schedule = (
        BlockSchedule(tuple(layers), pool, keep_from=len(layers))
        if layers
        else TransitionSchedule(pool)
    )
    widths: tuple[int, ...] = ()
    readers: tuple[int, ...] = ()
    if segments[0].prepends:
        widths = (layers[0].start, *[layer.stop - layer.start for layer in layers])
        readers = (*[layer.first for layer in layers], *([layers[-1].last + 1] if pool else []))
    group = reader.group(schedule, segments[0].options.backend, widths, readers)
    return GroupPlan(group, len(layers) + (1 if pool else 0))


def _read_layer(reader: Reader, segment: Segment, in_channels: int) -> LayerSpec:
    first = len(reader.bn_weights)
    reader.bn_relu(in_channels)
    channels = reader.size_keeping_conv(in_channels)[0]
    if reader.has_more():
        reader.bn_relu_after_conv(channels)
        channels = reader.size_keeping_conv(channels)[0]
        reader.finish()
    rate, axes = segment.dropout
    require(not rate or axes in (None, reader.axes), "", "has a dropout for other dimensions")
    start = reader.bn_weights[first].shape[0]  # Unlike `in_channels`, never symbolic.
    last = len(reader.bn_weights) - 1
    return LayerSpec(first, last, start, start + channels, rate, axes is not None)


def _read_transition(reader: Reader, in_channels: int) -> Pool:
    axes = reader.axes
    reader.bn_relu(in_channels)
    size = tuple(reader.size_keeping_conv(in_channels))[2:]
    reader.require(prod(size) == 1, "is not 1x1")
    pool = reader.take(KINDS[axes].avg_pool)
    window = window_of(pool, pool.kernel_size, axes)
    tiling = window == Window(window.size, window.size, (0,) * axes, (1,) * axes)
    usual = not pool.ceil_mode and getattr(pool, "divisor_override", None) is None
    pairs = usual and tiling and all(side in (1, 2) for side in window.size)
    reader.require(pairs, "does not average pairs, or single positions, along each axis")
    reader.finish()
    sides = pooled_size(reader.x.shape[1:-1], window.size)
    require(all(side > 0 for side in sides), "the input", "is too small to pool")
    return window.size
