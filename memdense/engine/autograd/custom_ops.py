"""A fused group as operators that `torch.compile` calls but does not look into.

Left to itself the compiler would store every concatenation again. An operator cannot take Python
objects, so a `GroupSpec` travels as JSON, which also makes it part of the compiler's cache key.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._utils.compiler import assume_constant_result
from ..ops.sync_group import SyncGroup
from ..plan.group import FusedGroup
from ..schedules.base import spec_of
from ..schedules.block import BlockSchedule
from ..schedules.running_stats import update_running
from ..schedules.spec import SCHEDULES, GroupSpec, Saved
from ..schedules.stats import NormSpec
from ..schedules.variant import Variant
from .node import load_saved, save, spread


def apply_as_operator(
    group: FusedGroup, x: Tensor, masks: Sequence[Tensor], needs_backward: bool
) -> Tensor:
    """As `node.apply_as_node`, but autograd can differentiate the output only once."""
    spec, x = _encode(group.spec), x.movedim(1, -1)
    results = _forward(spec, needs_backward, x, group.params, group.running, list(masks))
    if group.tracked:
        conv_biases = [bias.detach() for bias in group.spec.conv_biases(group.params)]
        _update(spec, group.rows, results[-1], conv_biases, group.tracked, group.counters)
    output: Tensor = results[0]
    return output


def _encode(spec: GroupSpec) -> str:
    kind: Any = type(spec.schedule)
    if kind.__name__ not in SCHEDULES:
        raise TypeError(f"{kind.__name__} cannot be compiled until it is listed in SCHEDULES")
    fields = [getattr(spec.schedule, name) for name in kind.__match_args__]
    settings = (spec.norms, str(spec.dtype), spec.backend, spec.sync, spec.variant)
    return _to_json(_constants((kind.__name__, fields, *settings)))


@assume_constant_result
def _to_json(fields: object) -> str:
    return json.dumps(fields)


def _constants(fields: object) -> object:
    """Plain nested tuples. A number that the compiler made symbolic is fixed again, and guarded."""
    if isinstance(fields, (tuple, list)):
        return tuple([_constants(field) for field in fields])
    if isinstance(fields, (int, float)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # It imports SymPy.

        return guard_scalar(fields)
    return fields


@functools.lru_cache(maxsize=256)
def _decode(encoded: str) -> GroupSpec:
    name, fields, norms, dtype, backend, sync, variant = json.loads(encoded)
    schedule = SCHEDULES[name].from_json(*fields)
    if isinstance(schedule, BlockSchedule):  # An operator may not write to its arguments.
        schedule = replace(schedule, owns_grad=False)
    return GroupSpec(
        schedule,
        tuple(map(NormSpec._make, norms)),
        getattr(torch, dtype.removeprefix("torch.")),
        backend,
        sync and SyncGroup(*sync),
        Variant.from_json(*variant),
    )


@torch.library.custom_op("memdense::forward", mutates_args=())
def _forward(
    encoded: str,
    needs_backward: bool,
    x: Tensor,
    params: list[Tensor],
    running: list[Tensor],
    masks: list[Tensor],
) -> list[Tensor]:
    spec = _decode(encoded)
    return _for_caller(*spec.forward(spec.ops(x.device), x, params, running, masks, needs_backward))


@_forward.register_fake
def _(
    encoded: str,
    needs_backward: bool,
    x: Tensor,
    params: list[Tensor],
    running: list[Tensor],
    masks: list[Tensor],
) -> list[Tensor]:
    results = _decode(encoded).results(spec_of(x), params, needs_backward)
    return _for_caller(*[result.empty() for result in results])


def _for_caller(output: Tensor, *others: Tensor) -> list[Tensor]:
    """The output as `[batch, channels, *positions]`, and as no view, so that it can be edited."""
    return [output.movedim(-1, 1).detach(), *others]


@torch.library.custom_op("memdense::backward", mutates_args=())
def _backward(
    encoded: str,
    needed: list[bool],
    grad: Tensor,
    activations: list[Tensor],
    stats: Tensor,
    params: list[Tensor],
    masks: list[Tensor],
) -> list[Tensor]:
    spec = _decode(encoded)
    grads = [grad, *[None] * (spec.schedule.outputs - 1)]
    saved = Saved(activations, stats, params, masks)
    results = spec.backward(spec.ops(grad.device), grads, saved, needed)
    # An operator's results may not share memory, and the norms' gradients, which come last, do.
    if count := sum(needed[-2 * len(spec.norms) :]):
        results[-count:] = torch._foreach_mul(results[-count:], 1)
    if needed[0]:
        results[0] = results[0].to(spec.schedule.saved_input(activations).dtype)
    return results


@_backward.register_fake
def _(
    encoded: str,
    needed: list[bool],
    grad: Tensor,
    activations: list[Tensor],
    stats: Tensor,
    params: list[Tensor],
    masks: list[Tensor],
) -> list[Tensor]:
    spec = _decode(encoded)
    conv_weights, bn_weights, bn_biases = spec.split(params)
    grads = [
        spec_of(spec.schedule.saved_input(activations)).empty(),
        *map(torch.empty_like, (*conv_weights, *spec.conv_biases(params))),
        *(torch.empty_like(vector, dtype=stats.dtype) for vector in (*bn_weights, *bn_biases)),
    ]
    return list(compress(grads, needed))


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.encoded, _, x, params, running, masks = inputs
    ctx.running = len(running)
    spec, (*results, stats) = _decode(ctx.encoded), output
    ctx.mark_non_differentiable(*output[1:])
    results[0] = results[0].movedim(1, -1)
    save(ctx, spec, Saved(spec.schedule.to_save(x, results), stats, params, masks))


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    assert grads[0] is not None
    saved = load_saved(ctx)
    needed = [ctx.needs_input_grad[2], *ctx.needs_input_grad[3]]
    results = _backward(ctx.encoded, needed, grads[0].movedim(1, -1), *saved)
    dx, *param_grads = spread(results, needed)
    return None, None, dx, param_grads, [None] * ctx.running, [None] * len(saved.masks)


_forward.register_autograd(_differentiate, setup_context=_set_up)


@torch.library.custom_op("memdense::update_running", mutates_args=("buffers", "counters"))
def _update(
    encoded: str,
    rows: int,
    stats: Tensor,
    conv_biases: list[Tensor],
    buffers: list[Tensor],
    counters: list[Tensor],
) -> None:
    """Traced, the hundreds of small updates in `update_running` would each be compiled."""
    # While it is being compiled, the planner can see shared tensors but not shared memory.
    if len({buffer.data_ptr() for buffer in buffers}) < len(buffers):
        raise RuntimeError(
            "two BatchNorms keep their running statistics in the same memory, which memdense "
            "cannot compile; give both the same tensor, or give each its own"
        )
    spec = _decode(encoded)
    stats = spec.variant.module_stats(spec.norms, stats, conv_biases)
    update_running(spec.norms, rows, stats, buffers, counters, spec.sync)
