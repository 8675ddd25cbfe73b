"""Running consecutive fused groups, from the caller's tensor to what the plain modules would give.

Tensors here are `[batch, channels, *positions]`. Between groups they are stored channels-last.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..._utils.torch_private import suggest_memory_format
from ..autograd import custom_ops, node
from ..graphs.policy import Replayer
from ..graphs.warm_up import WarmUp
from ..plan.group import FusedGroup
from ..plan.guards import ORDINARY_TYPES
from ..plan.keep_policy import may_accumulate
from ..plan.planner import Plan


def run_groups(
    plan: Plan, x: Tensor, replayer: Replayer | None = None, *, editable: bool = False
) -> Tensor:
    """The output has the plain modules' layout and type.

    It may be a block's buffer, which backward reads again, unless it is contiguous or `editable`.
    """
    if type(x) not in ORDINARY_TYPES:
        # A subclass such as MetaTensor labels the result as it would that of any other function.
        def unlabelled(x: Tensor) -> Tensor:
            return run_groups(plan, x.as_subclass(Tensor), replayer, editable=editable)

        labelled: Tensor = type(x).__torch_function__(unlabelled, (type(x),), (x,), {})
        return labelled
    layout, dtype = suggest_memory_format(x), x.dtype
    for group in plan.groups:
        layout, dtype = group.plain_format((layout, dtype))
    y = None if replayer is None else replayer.replay(x)
    if y is None:
        y = _run_eagerly(plan, x, None if replayer is None or replayer.run else replayer.warm_up)
        is_buffer = y.requires_grad and plan.groups[-1].returns_buffer
        copies = editable or layout == torch.contiguous_format
        if is_buffer and copies and not plan.groups[-1].reversed_widths:
            return y.to(dtype, copy=True, memory_format=layout)
    if widths := plan.groups[-1].reversed_widths:
        y = torch.cat(y.split_with_sizes(widths, 1)[::-1], 1)
    return y.contiguous(memory_format=layout).to(dtype)


def _run_eagerly(plan: Plan, x: Tensor, warm_up: WarmUp | None) -> Tensor:
    groups = plan.keeping(may_accumulate(plan.groups))
    if plan.needs_backward[0] and groups[0].rereads_more_than_plain(x):
        # The caller may refill `x` before backward, even where autograd cannot see it.
        x = groups[0].empty_input().copy_(x)
    address, nodes = 0 if warm_up is None else x.data_ptr(), []
    for group, needs_backward in zip(groups, plan.needs_backward, strict=True):
        x = _apply(group, x, needs_backward)
        if warm_up is not None and x.grad_fn is not None:
            nodes.append(x.grad_fn)
    if warm_up is not None:
        warm_up.watch(address, nodes)
    return x


def _apply(group: FusedGroup, x: Tensor, needs_backward: bool) -> Tensor:
    """Compute the output and move the running stats."""
    spec, drawn = group.spec, group.input
    if group.rows == 1 and not spec.sync and any(norm.use_batch_stats for norm in spec.norms):
        raise ValueError(
            "batch statistics need more than 1 value per channel, which an input of shape "
            f"{tuple(x.shape)} does not give; use a larger batch or input, or eval mode"
        )
    # Other ranks wait for this one even if its batch is empty, so it makes up an image.
    if empty := x.shape[0] == 0:
        x, drawn = torch.cat([x, x.new_zeros(1, *x.shape[1:])]), drawn.like((1, *drawn.shape[1:]))
        sync = spec.sync and spec.sync._replace(counted=False)
        group = replace(group, spec=spec._replace(sync=sync))
    apply = custom_ops.apply_as_operator if torch.compiler.is_compiling() else node.apply_as_node
    masks = spec.schedule.draw_masks(spec.schedule.empty_masks(drawn))
    output = apply(group, x, masks, needs_backward)
    return output[:0] if empty else output
