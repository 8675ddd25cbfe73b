"""Running a container's segments in turn, each in the leanest way that gives the plain result."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...fallback import Warned
from ..graphs.policy import Replayer, graph_key
from ..plan.container import Efficient, segments_of
from ..plan.guards import is_transformed, reason_in_call
from ..plan.planner import Plan, input_spec, plan_ahead
from ..plan.reason import FallbackReason
from ..plan.segments import Segment
from ..plan.sync import group_of
from .checkpointing import can_checkpoint, checkpoint_segment
from .groups import run_groups
from .observer import Outcome, Route, note, observations
from .plan_cache import PlanCache, call_modes
from .pooling import pool_leanly

# Calling such a segment's modules as they are is no fallback.
_SPARED = ("norm", "pooling", "other")


class CachedPlan(NamedTuple):
    plan: Plan
    replayer: Replayer | None = None


def run_segments(
    container: nn.Module,
    segments: list[Segment],
    x: Tensor,
    cache: PlanCache | None,
    warned: Warned,
) -> Tensor:
    # The activation so far is the concatenation of `maps`. Layers that are not fused append to it,
    # so that none holds a concatenation for long.
    maps = [x]
    exposed = True  # Whether the user's code may hold one of `maps`.
    while segments:
        if segments[0].role != "layer" or segments[0].opens_block:
            maps = [_joined(maps)]
        plan, replayer = _plan(segments, maps, cache)
        if observations():
            note(_fused_outcomes(plan, segments))
        segments = plan.rest
        if plan.groups:
            maps = [_joined(maps)]
            # A block's buffer is handed on as it is only to what will not write to it.
            only_read = len(segments) > 0 and (
                segments[0].takes_list or can_checkpoint(segments[0])
            )
            maps, exposed = [run_groups(plan, maps[0], replayer, editable=not only_read)], False
        else:
            segment, *segments = segments
            maps, exposed = _call_unfused(segment, maps, exposed, warned)
            # The user's code, such as a hook, may have edited the modules that are still to come.
            maybe_edited = len(segments) > 0 and not can_checkpoint(segment)
            if maybe_edited and not (cache and cache.holds(container)):
                cache = None
                if isinstance(container, Efficient):
                    segments = segments_of(container, container._prefix, segment.position)
    return _joined(maps)


def unfused_route(segment: Segment) -> Route:
    spared = segment.role in _SPARED or segment.options.recompute == "never"
    return "ordinary" if spared or not can_checkpoint(segment) else "recomputed"


def _fused_outcomes(plan: Plan, segments: list[Segment]) -> list[Outcome]:
    remaining = iter(segments)
    return [
        Outcome(next(remaining), "fused", group.spec.ops(group.input.device).name)
        for group in plan.groups
        for _ in range(group.segments)
    ]


def _joined(maps: list[Tensor]) -> Tensor:
    return maps[0] if len(maps) == 1 else torch.cat(maps, 1)


def _reason_in_any(maps: list[Tensor]) -> FallbackReason | None:
    # One of each class and type is enough: a block has dozens.
    for x in {(type(x), x.dtype): x for x in maps}.values():
        if reason := reason_in_call(x):
            return reason
    return None


def _plan(segments: list[Segment], maps: list[Tensor], cache: PlanCache | None) -> CachedPlan:
    first = segments[0]
    if first.role in ("pooling", "other") or first.reason or is_transformed(maps[-1]):
        return CachedPlan(Plan([], segments))
    if reason := _reason_in_any(maps):
        return CachedPlan(Plan([], [first.blocked_by(reason), *segments[1:]]))
    x, requires_grad = input_spec(*maps), any(each.requires_grad for each in maps)
    if cache is None:
        return CachedPlan(plan_ahead(segments, x, requires_grad))

    def plan_anew() -> CachedPlan:
        plan = plan_ahead(segments, x, requires_grad)
        return CachedPlan(plan, Replayer.of(plan, cache.history))

    sync_groups = tuple(map(group_of, cache.sync_norms))
    key = (first.position, x, requires_grad, sync_groups, call_modes(x.device), graph_key(x.device))
    return cache.get(key, plan_anew)


def _call_unfused(
    segment: Segment, maps: list[Tensor], exposed: bool, warned: Warned
) -> tuple[list[Tensor], bool]:
    """The maps after `segment`, and whether the user's code may hold one of them."""
    route: Route = "ordinary"
    if segment.reason and segment.role not in _SPARED and _trains(segment, maps):
        route = "ordinary" if _reason_in_any(maps) else unfused_route(segment)
        warned.report(*segment.reason, route)
    note([Outcome(segment, route, reason=segment.reason)])
    if route == "recomputed":
        # Backward reads the maps again, which the plain modules' may not.
        inputs = [x.clone() for x in maps] if exposed else maps
        return _extended(inputs, checkpoint_segment(segment, inputs), segment), False
    if segment.role == "pooling" and _may_pool_leanly(segment, maps):
        return [pool_leanly(segment, maps[0])], False
    if segment.role == "layer" and segment.layer is None:
        x = torch.cat(maps, 1) if segment.reads_copy else _joined(maps)
        inputs = maps if segment.reads_copy else [x]
        for module in segment.modules():
            x = module(x)
        return _extended(inputs, segment.dropout.apply(x), segment), True
    if segment.takes_list:
        assert segment.layer is not None
        maps.append(segment.layer(maps))
        return maps, True
    x = _joined(maps)
    maps.clear()  # Without autograd, each input is freed as soon as it has been used.
    for module in segment.modules():
        x = module(x)
    return [x], True


def _extended(maps: list[Tensor], result: Tensor, segment: Segment) -> list[Tensor]:
    if segment.role != "layer":
        return [result]
    return [result, *maps] if segment.prepends else [*maps, result]


def _may_pool_leanly(segment: Segment, maps: list[Tensor]) -> bool:
    eager = not torch.compiler.is_compiling() and not is_transformed(maps[0])
    return eager and can_checkpoint(segment) and not _reason_in_any(maps)


def _trains(segment: Segment, maps: list[Tensor]) -> bool:
    if not torch.is_grad_enabled() or is_transformed(maps[-1]):
        return False
    params = [tensor for module in segment.modules() for tensor in module.parameters()]
    # DataParallel's replicas list no parameters.
    return any(t.requires_grad for t in [*maps, *params]) or not params
