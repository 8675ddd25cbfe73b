"""Which layers keep their bottleneck's output for backward, and which compute it again.

A step usually peaks in the first block's backward pass. The later blocks work on smaller images,
and below that peak there is room for some of their bottlenecks.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod
from typing import Literal, NamedTuple

import torch

from ..._utils.torch_private import has_saved_tensor_hooks
from ..ops.chunks import bottleneck_groups
from ..schedules.block import BlockSchedule
from .group import FusedGroup

Recompute = Literal["auto", "always", "never"]

# The share of the peak's activations that is counted on. The rest allows for temporaries.
_USABLE = 0.9
_USABLE_IN_PLACE = 0.94  # Those kernels have fewer.
# After the last block come a norm, a ReLU and pooling, each with a result or gradient of its size.
_HEAD_BUFFERS = 4
# A CPU recomputes a bottleneck a second time if that takes this share off the peak.
_WORTH_RECOMPUTING = 1 / 8


class _Footprint(NamedTuple):
    """A block's bytes, for each position of the first block's input."""

    buffer: float  # Held from its forward pass to the end of its backward pass.
    working: float  # During its backward pass only, with a bottleneck and its gradient.
    gradients: float  # Of its conv weights.
    bottlenecks: list[float]
    in_place: bool  # Whether a bottleneck's gradient is written over it.


def choose_kept(
    groups: Sequence[FusedGroup],
    modes: Sequence[Recompute],
    needs_backward: Sequence[bool],
    accumulating: bool,
) -> list[FusedGroup]:
    """`groups`, which run one after another, with `keep_from` set in the blocks among them."""
    chosen = list(groups)
    # A group that no gradient reaches has no backward pass, and holds nothing.
    blocks = [
        (index, group.spec.schedule)
        for index, group in enumerate(groups)
        if needs_backward[index] and isinstance(group.spec.schedule, BlockSchedule)
    ]
    if not blocks:
        return chosen

    footprints = _footprints([(groups[index], block) for index, block in blocks])
    lean = _is_lean_on_cpu(groups[blocks[0][0]], footprints[0])
    room = _room(footprints, lean, accumulating)
    # The last layers first: they read the most channels for each one that they would keep.
    for number in reversed(range(len(blocks))):
        index, block = blocks[number]
        keep_from = 0 if modes[index] == "never" else len(block.layers)
        for size in reversed(footprints[number].bottlenecks if modes[index] == "auto" else []):
            # What a block keeps is there in its own backward pass and in those of later blocks.
            if size > min(room[number:]):
                break
            room[number:] = [left - size for left in room[number:]]
            keep_from -= 1
        block = replace(block, keep_from=keep_from, lean=lean and number == 0)
        spec = groups[index].spec._replace(schedule=block)
        chosen[index] = replace(groups[index], spec=spec)
    return chosen


def may_accumulate(groups: Sequence[FusedGroup]) -> bool:
    """Whether the conv weights' gradients may be added to existing ones, and so freed at once."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    # A checkpoint repeats this call, perhaps after `zero_grad`, and needs the same tensors saved.
    if has_saved_tensor_hooks():
        return True
    return any(w.is_leaf and w.grad is not None for group in groups for w in group.conv_weights)


def _footprints(blocks: Sequence[tuple[FusedGroup, BlockSchedule]]) -> list[_Footprint]:
    # A compiled graph serves many batch sizes, so there the choice must hold for the largest.
    positions = (
        inf if torch.compiler.is_compiling() else max(prod(blocks[0][0].input.shape[:-1]), 1)
    )
    footprints, share = [], 1.0
    for group, block in blocks:
        conv_weights, element = group.conv_weights, share * group.spec.dtype.itemsize
        buffer = block.out_channels * share * group.input.dtype.itemsize
        bottlenecks = [
            conv_weights[layer.first].shape[0] * element if layer.bottleneck else 0.0
            for layer in block.layers
        ]
        growth = (block.out_channels - block.in_channels) / len(block.layers) * element
        working = buffer + 2 * max(bottlenecks) + growth
        gradients = sum(w.numel() * w.dtype.itemsize for w in conv_weights if w.requires_grad)
        in_place = _works_in_place(group, block)
        footprints.append(_Footprint(buffer, working, gradients / positions, bottlenecks, in_place))
        share /= prod(block.pool)
    return footprints


def _works_in_place(group: FusedGroup, block: BlockSchedule) -> bool:
    spec, conv_weight = group.spec, group.conv_weights[block.layers[0].last]
    if torch.compiler.is_compiling():  # Choosing the ops cannot be traced.
        return not conv_weight.is_cpu and spec.dtype.itemsize == 2 and conv_weight.dim() == 4
    return spec.ops(group.input.device).overwrites_bottleneck(conv_weight, spec.dtype)


def _is_lean_on_cpu(group: FusedGroup, footprint: _Footprint) -> bool:
    """Whether a CPU should go through this, the first block, with no whole bottleneck."""
    bottleneck = max(footprint.bottlenecks)
    pays = bottleneck >= _WORTH_RECOMPUTING * (footprint.buffer + footprint.working)
    if not (pays and group.conv_weights[0].is_cpu):
        return False
    if torch.compiler.is_compiling():
        return True
    elements = group.rows * int(bottleneck) // group.spec.dtype.itemsize
    return bool(bottleneck_groups(group.input.shape[0], elements))


def _room(footprints: Sequence[_Footprint], lean: bool, accumulating: bool) -> list[float]:
    """How far each block's backward pass stays below the peak, when nothing is kept."""
    buffers, needs, peak = 0.0, [], 0.0
    for index, (buffer, working, gradients, bottlenecks, in_place) in enumerate(footprints):
        buffers += buffer
        # A gradient that is added to an existing one is freed at once.
        later = 0.0 if accumulating else sum(each.gradients for each in footprints[index + 1 :])
        # Each need is taken high and the peak low, so that a wrong guess keeps too little. A
        # backward pass starts with none of its own gradients, and ends with them all.
        head = _HEAD_BUFFERS * buffer if index == len(footprints) - 1 else 0.0
        needs.append(buffers + max(working, head) + gradients + later)
        spared = max(bottlenecks) if in_place or (lean and index == 0) else 0.0
        start = (_USABLE_IN_PLACE if in_place else _USABLE) * (buffers + working - spared)
        end = _USABLE * (buffers + buffer) + gradients
        peak = max(peak, max(start, end) + later)
    return [peak - need for need in needs]
