"""Reading live modules into a part that the engine can run, or the reason why it cannot.

Nothing is cached: users replace, freeze, hook and prune modules between calls. `torch.compile`
traces this code, and so guards on all that it reads.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..dimensions import KINDS
from ..window import Window, window_of
from .obstacle import Obstacle, Unfusable, require
from .ops.backends import Backend
from .ops.library import POOL
from .part import Part
from .pieces import Piece
from .reader import Reader
from .schedules.base import Outline
from .schedules.norm_relu import NormRelu
from .schedules.stage import Layer, Stage
from .schedules.stem import Stem
from .schedules.transition import Transition


class Plan(NamedTuple):
    """`part` stands for the first `length` pieces. `obstacle` is that of the piece after them."""

    part: Part | None
    length: int
    obstacle: Obstacle | None = None


def plan_leading(pieces: Sequence[Piece], x: Outline) -> Plan:
    """Fuse as many as one part can hold: the stem, or dense layers and a transition."""
    first = pieces[0]
    if first.obstacle or first.role == "other":
        return Plan(None, 0, first.obstacle)
    try:
        reader = Reader(x, x.dtype if first.role == "norm" else _conv_dtype(x))
        if first.role == "stem":
            return Plan(_read_stem(reader, first), 1)
        if first.role == "norm":
            return Plan(_read_norm(reader, first), 1)
    except Unfusable as refusal:
        return Plan(None, 0, refusal.args[0].under(first.prefix))
    return _plan_stage(reader, pieces)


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


def _conv_dtype(x: Outline) -> torch.dtype:
    """The type that a convolution of `x` computes in."""
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    dtype = torch.get_autocast_dtype(x.device.type)
    complaint = f"is {x.dtype} under {dtype} autocast"
    require(x.dtype in (dtype, torch.float32), "the input", complaint, "pass float32")
    return dtype


def _start(reader: Reader, piece: Piece) -> None:
    require(reader.axes in KINDS, "the input", "is not a batch of signals, images or volumes")
    assert piece.calls is not None
    reader.start(piece.calls)


def _read_norm(reader: Reader, piece: Piece) -> Part:
    _start(reader, piece)
    reader.norm(reader.x.shape[-1])
    if rectified := reader.has_more():
        reader.take(nn.ReLU)
    return Part(NormRelu(rectified), reader.weights, reader.x, reader.dtype, piece.settings.backend)


def _read_stem(reader: Reader, piece: Piece) -> Part:
    """A convolution, a BatchNorm, a ReLU and a max pooling, in that order."""
    _start(reader, piece)
    x, axes = reader.x, reader.axes
    conv, shape = reader.conv(x.shape[-1])
    reader.norm_relu(shape[0])
    pool = reader.take(KINDS[axes].max_pool)
    reader.require(not (pool.ceil_mode or pool.return_indices), "has unusual settings")
    stem = Stem(window_of(conv, tuple(shape)[2:], axes), window_of(pool, pool.kernel_size, axes))
    fits = all(2 * pad <= size for size, pad in zip(*stem.pool[::2], strict=True))
    reader.require(fits, "pads by more than half its window")
    reader.finish()
    convolved = stem.conv.output_size(x.shape[1:-1])
    sides = [*convolved, *stem.pool.output_size(convolved)]
    require(all(side > 0 for side in sides), "the input", "is too small for the stem")
    backend, (filters,) = piece.settings.backend, reader.weights.filters
    return Part(stem, reader.weights, x, reader.dtype, backend, filters)


def _plan_stage(reader: Reader, pieces: Sequence[Piece]) -> Plan:
    layers: list[Layer] = []
    width, transition = reader.x.shape[-1], False
    for piece in pieces:
        same_block = piece.role == "layer" and not (layers and piece.opens_block)
        if transition or piece.obstacle or not (same_block or piece.role == "transition"):
            break
        try:
            _start(reader, piece)
            if transition := piece.role == "transition":
                _read_transition(reader, width)
            else:
                layers.append(_read_layer(reader, piece, width))
                width = layers[-1].stop
        except Unfusable as refusal:
            # The reader holds some of this piece's tensors, so those before it are read again.
            before = _plan_stage(Reader(reader.x, reader.dtype), pieces[: len(layers)])
            return Plan(before.part, before.length, refusal.args[0].under(piece.prefix))
    if not (layers or transition):
        return Plan(None, 0)
    weights, backend = reader.weights, pieces[0].settings.backend
    stage = Stage(tuple(layers), transition, keep_from=len(layers)) if layers else Transition()
    final_filters = weights.filters[-1] if transition else None
    part = Part(stage, weights, reader.x, reader.dtype, backend, final_filters)
    return Plan(part, len(layers) + int(transition))


def _read_layer(reader: Reader, piece: Piece, width: int) -> Layer:
    first = len(reader.weights.norms)
    reader.norm_relu(width)
    channels = reader.size_keeping_conv(width)[0]
    if reader.has_more():
        reader.norm_relu(channels)
        channels = reader.size_keeping_conv(channels)[0]
        reader.finish()
    rate, axes = piece.dropout
    require(not rate or axes in (None, reader.axes), "", "has a dropout for other dimensions")
    start = reader.weights.weights[first].shape[0]  # Unlike `width`, never symbolic.
    last = len(reader.weights.norms) - 1
    return Layer(first, last, start, start + channels, rate, axes is not None)


def _read_transition(reader: Reader, width: int) -> None:
    axes = reader.axes
    reader.norm_relu(width)
    size = tuple(reader.size_keeping_conv(width))[2:]
    reader.require(prod(size) == 1, "is not 1x1")
    pool = reader.take(KINDS[axes].avg_pool)
    halving = Window((POOL,) * axes, (POOL,) * axes, (0,) * axes, (1,) * axes)
    usual = not pool.ceil_mode and getattr(pool, "divisor_override", None) is None
    halves = usual and window_of(pool, pool.kernel_size, axes) == halving
    reader.require(halves, "does not average pairs along each axis")
    reader.finish()
    require(all(side >= POOL for side in reader.x.shape[1:-1]), "the input", "is too small to pool")
