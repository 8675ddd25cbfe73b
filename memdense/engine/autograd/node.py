"""Running a fused group eagerly, as one node of the autograd graph.

The node's tensors are `[batch, channels, *positions]`; the schedule gets channels-last views.
"""

from collections.abc import Sequence
from itertools import compress, islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._utils.compiler import never_compiled
from ..._utils.torch_private import is_batched, will_execute
from ..ops.base import Ops
from ..plan.group import FusedGroup
from ..schedules.running_stats import update_running
from ..schedules.spec import GroupSpec, Saved

T = TypeVar("T")


def apply_as_node(
    group: FusedGroup, x: Tensor, masks: Sequence[Tensor], needs_backward: bool
) -> Tensor:
    if needs_backward:
        output: Tensor = _GroupNode.apply(group, masks, x, *group.params)[0]
        return output
    ops = group.spec.ops(x.device)
    return forward_and_track(group, ops, x.movedim(1, -1), masks, False)[0].movedim(-1, 1)


def forward_and_track(
    group: FusedGroup, ops: Ops, x: Tensor, masks: Sequence[Tensor], needs_backward: bool
) -> list[Tensor]:
    """`GroupSpec.forward`, and the update of the running stats."""
    spec = group.spec
    results = spec.forward(ops, x, group.params, group.running, masks, needs_backward)
    if group.tracked:
        buffers = (group.tracked, group.counters)
        stats = spec.variant.module_stats(spec.norms, results[-1], spec.conv_biases(group.params))
        update_running(spec.norms, group.rows, stats, *buffers, spec.sync)
    return results


class _GroupNode(torch.autograd.Function):
    """Every tensor goes through `save_for_backward`, so autograd checks it and frees it."""

    # Newer versions of torch then hand over the gradients in a list, and keep no reference to them.
    boxed_grads_call = True

    @staticmethod
    def forward(
        ctx: Any, group: FusedGroup, masks: Sequence[Tensor], x: Tensor, *params: Tensor
    ) -> tuple[Tensor, ...]:
        spec = group.spec
        ctx.ops = spec.ops(x.device)
        # The stats move in here, since a checkpoint's second pass ends at the last save.
        *results, stats = forward_and_track(group, ctx.ops, x.movedim(1, -1), masks, True)
        # `detach` hides that these are views: an in-place edit of a view would be refused, or
        # would drop the gradient hooks on it.
        results = [y.movedim(-1, 1).detach() for y in results]
        save(ctx, spec, Saved(spec.schedule.to_save(x, results), stats, params, masks))
        return tuple(results[: spec.schedule.outputs])

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        grads = given[0] if isinstance(given[0], list) else list(given)
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        saved, needed = load_saved(ctx), needed_grads(ctx, first=2)
        saved = saved._replace(activations=[t.movedim(1, -1) for t in saved.activations])
        grads[:] = [grad if grad is None else grad.movedim(1, -1) for grad in grads]
        results: Sequence[Tensor | None]
        if needs_autograd(grads):
            results = _autograd_backward(ctx.spec, grads, saved, needed)
        else:
            results = ctx.spec.backward(ctx.ops, grads, saved, needed)
        dx, *param_grads = spread(results, needed)
        return (None, None, dx if dx is None else dx.movedim(-1, 1), *param_grads)


def save(ctx: Any, spec: GroupSpec, saved: Saved) -> None:
    """Leave `spec` and `saved` on an autograd context."""
    ctx.set_materialize_grads(False)
    ctx.spec, ctx.counts = spec, (len(saved.activations), len(saved.params))
    ctx.save_for_backward(saved.stats, *saved.activations, *saved.params, *saved.masks)


def load_saved(ctx: Any) -> Saved:
    tensors = iter(ctx.saved_tensors)
    stats = next(tensors)
    activations, params = (list(islice(tensors, count)) for count in ctx.counts)
    return Saved(activations, stats, params, list(tensors))


def spread(items: Sequence[T], needed: Sequence[bool]) -> list[T | None]:
    """`items` at the places that are `needed`, and None at the others."""
    remaining = iter(items)
    return [next(remaining) if need else None for need in needed]


def needed_grads(ctx: Any, first: int) -> Sequence[bool]:
    """For the input, which is argument `first` of the node, and for the parameters after it.

    `needs_input_grad` is set for the parameters even in a pass for the input's gradient alone.
    """
    needed: Sequence[bool] = ctx.needs_input_grad[first:]
    if needed[0] and not any(node and will_execute(node) for node, _ in ctx.next_functions[1:]):
        return (True,) + (False,) * (len(needed) - 1)
    return needed


def needs_autograd(grads: Sequence[Tensor | None]) -> bool:
    """Whether this backward pass runs under `create_graph=True`, or under `vmap`."""
    return torch.is_grad_enabled() or any(grad is not None and is_batched(grad) for grad in grads)


def _autograd_backward(
    spec: GroupSpec, grads: Sequence[Tensor | None], saved: Saved, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    """The same gradients from a graph of ordinary operators, at the plain model's memory."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(saved.stats.device.type, enabled=False):
        # `autograd.grad` stops at these fresh views. From the parameters themselves it would also
        # find a path through the saved activations, and so through this very node.
        inputs = (spec.schedule.saved_input(saved.activations), *saved.params)
        x, *params = (t.view_as(t) for t in inputs)
        outputs = spec.schedule.differentiable(x, spec.operands(saved._replace(params=params)))
        pairs = [(y, g) for y, g in zip(outputs, grads, strict=True) if g is not None]
        return torch.autograd.grad(
            [y for y, _ in pairs],
            list(compress((x, *params), needed)),
            [g for _, g in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
