"""Which layers keep their bottleneck's output for backward, and which compute it again.

A step usually peaks in the first block's backward pass. The later blocks work on smaller images,
and below that peak there is room for some of their bottlenecks.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod
from typing import Literal, NamedTuple, get_args

import torch

from .ops.library import POOL
from .part import Part
from .schedules.stage import Stage

Recompute = Literal["auto", "always", "never"]
RECOMPUTE_MODES = get_args(Recompute)

# Of the activations at the peak. The rest allows for temporaries, which are not counted below.
_USABLE = 0.9
# After the last block come a norm, a ReLU and pooling, each with a result or gradient of its size.
_HEAD_BUFFERS = 4


class _Footprint(NamedTuple):
    """A stage's bytes, for each position of the first stage's input."""

    buffer: float  # Held from its forward pass to the end of its backward pass.
    working: float  # During its backward pass only.
    gradients: float  # Of its filters.
    bottlenecks: list[float]


def choose_kept(parts: Sequence[Part], modes: Sequence[Recompute], input_trains: bool) -> None:
    """Set `keep_from` in the stages among `parts`, which run one after another."""
    if not torch.is_grad_enabled():
        return
    stages: list[tuple[Part, Stage, Recompute]] = []
    trains = input_trains
    for part, mode in zip(parts, modes, strict=True):
        # A part that no gradient reaches has no backward pass, and holds nothing.
        trains = trains or any(tensor.requires_grad for tensor in part.weights.parameters())
        if trains and isinstance(part.schedule, Stage):
            stages.append((part, part.schedule, mode))
    if not stages:
        return

    footprints = _footprints([(part, stage) for part, stage, _ in stages])
    filters = [tensor for part, _, _ in stages for tensor in part.weights.filters]
    room = _room(footprints, _may_accumulate(filters))
    # The last layers first: they read the most channels for each one that they would keep.
    for index in reversed(range(len(stages))):
        part, stage, mode = stages[index]
        keep_from = 0 if mode == "never" else len(stage.layers)
        for size in reversed(footprints[index].bottlenecks if mode == "auto" else []):
            # What a stage keeps is there in its own backward pass and in those of later stages.
            if size > min(room[index:]):
                break
            room[index:] = [left - size for left in room[index:]]
            keep_from -= 1
        part.schedule = replace(stage, keep_from=keep_from)


def _may_accumulate(filters: Sequence[torch.Tensor]) -> bool:
    if torch.compiler.is_compiling():
        return False
    # A checkpoint repeats this call, perhaps after `zero_grad`, and needs the same tensors saved.
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return True
    return any(tensor.is_leaf and tensor.grad is not None for tensor in filters)


def _footprints(stages: Sequence[tuple[Part, Stage]]) -> list[_Footprint]:
    # A compiled graph serves many batch sizes, so there the choice must hold for the largest.
    positions = (
        inf if torch.compiler.is_compiling() else max(prod(stages[0][0].input.shape[:-1]), 1)
    )
    footprints, share = [], 1.0
    for part, stage in stages:
        filters, element = part.weights.filters, share * part.dtype.itemsize
        buffer = stage.width * share * part.input.dtype.itemsize
        bottlenecks = [
            filters[layer.first].shape[0] * element if layer.bottleneck else 0.0
            for layer in stage.layers
        ]
        growth = (stage.width - stage.input_width) / len(stage.layers) * element
        working = buffer + 2 * max(bottlenecks) + growth
        gradients = sum(f.numel() * f.dtype.itemsize for f in filters if f.requires_grad)
        footprints.append(_Footprint(buffer, working, gradients / positions, bottlenecks))
        share = share / POOL ** (len(part.input.shape) - 2) if stage.transition else share
    return footprints


def _room(footprints: Sequence[_Footprint], accumulating: bool) -> list[float]:
    """How far each stage's backward pass stays below the peak, when nothing is kept."""
    buffers, needs, peak = 0.0, [], 0.0
    for index, (buffer, working, gradients, _) in enumerate(footprints):
        buffers += buffer
        # A gradient that is added to an existing one is freed at once.
        later = 0.0 if accumulating else sum(each.gradients for each in footprints[index + 1 :])
        # Each need is taken high and the peak low, so that a wrong guess keeps too little. A
        # backward pass starts with none of its own gradients, and ends with them all.
        head = _HEAD_BUFFERS * buffer if index == len(footprints) - 1 else 0.0
        needs.append(buffers + max(working, head) + gradients + later)
        start, end = _USABLE * (buffers + working), _USABLE * (buffers + buffer) + gradients
        peak = max(peak, max(start, end) + later)
    return [peak - need for need in needs]
